"""Callbacks follow a solver's epochs, and may stop it."""

import copy
import shutil
import sys
from collections.abc import Callable
from functools import cache
from typing import Any, Self

from ann_accel.forking import IMPORT_LOCK, held_across_fork
from ann_accel.training.state import Parameters, TrainState

BAR_FORMAT = "{desc} |{bar}| {elapsed}, {remaining} left{postfix}"


class Callback:
    """Does nothing at each event. An L-BFGS iteration counts as an epoch."""

    is_thread_safe = True  # Otherwise an ensemble's members train one after another.
    is_verbose = False  # whether messages are shown, and so worth composing

    def on_train_begin(self, state: TrainState, max_epochs: int) -> None:
        """The state's history is not empty if the fit has been resumed from a checkpoint."""

    def on_epoch_begin(self) -> None: ...

    def on_progress(self, share: float) -> None:
        """This share of the current epoch is done."""

    def log(self, message: str, is_routine: bool = False) -> None:
        """Report a message, such as a change of learning rate. A routine one comes every epoch."""

    def on_epoch_end(self, state: TrainState, parameters: Callable[[], Parameters]) -> bool:
        """Return True to stop. The history has the epoch, and `parameters` fetches its result."""
        return False


@cache
def _tqdm() -> Any:
    """Return tqdm's class with its thread lock alone, which a forked child can be given free."""
    with IMPORT_LOCK:
        from tqdm.std import TqdmDefaultWriteLock, tqdm

    bar: Any = type("tqdm", (tqdm,), {})
    bar.set_lock(held_across_fork(TqdmDefaultWriteLock.th_lock))
    return bar


class ProgressLog(Callback):
    """Prints the messages, or shows one progress bar for all of a fit's networks.

    Parameters
    ----------
    verbose : bool
    networks : int
        How many are trained. Each of several needs its own callback, from `for_members`.
    elapsed_share : callable or None
        Returns the share of the allowed time that has passed. Without it, there is no bar.
    unit : str
        What the bar calls an epoch.
    """

    def __init__(
        self,
        verbose: bool,
        networks: int = 1,
        elapsed_share: Callable[[], float] | None = None,
        unit: str = "epoch",
    ) -> None:
        self.is_verbose, self._unit, self._elapsed_share = verbose, unit, elapsed_share
        self.networks = int(networks)
        self._shares: dict[int, float] = {}  # that each network has done
        self._bar: Any = None
        self.number = 0  # of this callback's network
        self._done, self._max_epochs = 0, 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if self._bar is not None:
            if not kind:
                self._bar.n = 1.0
            self._bar.close()

    def for_members(self, max_epochs: int) -> list[Self]:
        """Return a callback for each network. They share this one's bar."""
        self._max_epochs = max_epochs
        self._open_bar()
        members = [copy.copy(self) for _ in range(self.networks)]
        for number, member in enumerate(members):
            member.number = number
        return members

    def on_train_begin(self, state: TrainState, max_epochs: int) -> None:
        self._done, self._max_epochs = len(state.history.losses), max_epochs
        self._open_bar()

    def _open_bar(self) -> None:
        is_wanted = self.is_verbose and self._elapsed_share and self._bar is None
        if is_wanted and sys.stdout and sys.stdout.isatty():
            columns, rows = shutil.get_terminal_size()  # tqdm hides where the size reads as zero.
            options = {"bar_format": BAR_FORMAT, "miniters": 0, "ncols": columns - 1, "nrows": rows}
            options |= {"initial": self._done / self._max_epochs, "file": sys.stdout}
            self._bar = _tqdm()(desc=self._title(), total=1.0, **options)

    def _title(self) -> str:
        counts = [(self._unit, self._done, self._max_epochs)]
        if self.networks > 1:
            counts.insert(0, ("network", self.number + 1, self.networks))
        return ", ".join(f"{name} {n:{len(str(of))}}/{of}" for name, n, of in counts).capitalize()

    def on_progress(self, share: float) -> None:
        if self._bar is not None and self._elapsed_share:
            with self._bar.get_lock():
                self._shares[self.number] = (self._done + share) / self._max_epochs
                done = max(sum(self._shares.values()) / self.networks, self._elapsed_share())
                self._bar.update(max(min(done, 1 - 1e-9) - self._bar.n, 0.0))

    def log(self, message: str, is_routine: bool = False) -> None:
        if self.networks > 1:
            message = f"Network {self.number + 1}: {message}"
        if self._bar is not None:
            if not is_routine:
                self._bar.write(message, sys.stdout)
        elif self.is_verbose:
            print(f"{message}\n", end="")  # One write, so that threads cannot mix their lines.

    def on_epoch_end(self, state: TrainState, parameters: Callable[[], Parameters]) -> bool:
        self._done += 1
        if self._bar is not None:
            curves = {"loss": state.history.losses, "validation score": state.history.scores}
            text = ", ".join(f"{name} {curve[-1]:#.4g}" for name, curve in curves.items() if curve)
            self._bar.set_description_str(self._title(), refresh=False)
            self._bar.set_postfix_str(text, refresh=False)
            self.on_progress(0.0)
        return False
