"""Follows a fit for its user: printed lines or a progress bar, and scikit-learn's callbacks."""

import math
import shutil
import sys
import time
from collections.abc import Callable
from typing import Any, Self

from ann_accel.estimators.calls import Call
from ann_accel.training.epochs import Watcher
from ann_accel.training.problem import Parameters
from ann_accel.training.ranks import Ranks
from ann_accel.training.record import Record

BAR_FORMAT = "{desc} |{bar}| {elapsed}, {remaining} left{postfix}"


class Progress(Watcher):
    """Lasts for one call to `fit` or `partial_fit`."""

    def __init__(self, model: Any, call: Call, ranks: Ranks) -> None:
        super().__init__(model.max_time)
        data, partial, self._ranks = call.data, call.partial, ranks
        self._verbose = model.verbose and ranks.rank == 0
        self._model, self._epochs = model, 1 if partial else int(model.max_iter)
        self._wants_bar = self._verbose and not partial and sys.stdout and sys.stdout.isatty()
        self._bar: Any = None
        self._context: Any = None
        self._done, self.was_stopped = 0, False
        metadata = None if data[2] is None else {"sample_weight": data[2]}
        self._arguments = {"estimator": model, "X": data[0], "y": data[1], "metadata": metadata}

    def __enter__(self) -> Self:
        if hasattr(self._model, "_skl_callbacks"):  # A context costs a tenth of a small call.
            self._context = self._model._init_callback_context(max_subtasks=self._epochs)
            self._context.call_on_fit_task_begin(**self._arguments)
        return self

    def __exit__(self, kind: Any, *exception: object) -> None:
        if self._bar is not None:
            self._bar.n = self._bar.n if kind else self._bar.total
            self._bar.close()
        if self._context is not None and not kind:
            self._context.call_on_fit_task_end(**self._arguments, reconstruction_attributes={})

    def follow(self, record: Record, snapshot: Callable[[Parameters], Any]) -> None:
        """Start on a solver's record. `snapshot` makes a model of it, with the given weights."""
        self._record, self._snapshot, self._done = record, snapshot, len(record.losses)
        if self._wants_bar:
            from tqdm import tqdm

            columns, rows = shutil.get_terminal_size()  # tqdm hides where the size reads as zero.
            options = {"bar_format": BAR_FORMAT, "miniters": 0, "ncols": columns - 1, "nrows": rows}
            self._bar = tqdm(
                desc=self._title(),
                total=1.0,
                initial=self._done / self._epochs,
                file=sys.stdout,
                **options,
            )

    def _title(self) -> str:
        kind = "Iteration" if self._model.solver == "lbfgs" else "Epoch"
        return f"{kind} {self._done:{len(str(self._epochs))}}/{self._epochs}"

    def _draw(self, epochs: float) -> None:
        share = max(epochs / self._epochs, (time.monotonic() - self.started) / self.max_seconds)
        self._bar.update(max(min(share, 1.0) - self._bar.n, 0.0) * (1 - 1e-12))

    def has_time(self, share: float = 0.0) -> bool:
        if self._bar is not None:
            self._draw(self._done + share)
        return self.max_seconds == math.inf or self._ranks.first(super().has_time())

    def begin(self) -> None:
        if self._context is not None:
            self._task = self._context.subcontext(task_name="epoch")
            self._task.call_on_fit_task_begin(**self._arguments)

    def report(self, line: str) -> None:
        if self._verbose and self._bar is None:
            print(line)

    def say(self, line: str) -> None:
        self.report(line) if self._bar is None else self._bar.write(line, sys.stdout)

    def end(self, weights: Callable[[], Parameters]) -> bool:
        self._done, record = self._done + 1, self._record
        if self._bar is not None:
            figures = {"loss": record.losses, "validation score": record.scores}
            text = ", ".join(f"{name} {curve[-1]:#.4g}" for name, curve in figures.items() if curve)
            self._bar.set_description_str(self._title(), refresh=False)
            self._bar.set_postfix_str(text, refresh=False)
            self._draw(self._done)
        if self._context is not None:
            self.was_stopped = self._task.call_on_fit_task_end(
                **self._arguments, reconstruction_attributes=lambda: vars(self._snapshot(weights()))
            )
        self.was_stopped = self._ranks.any(self.was_stopped)
        return self.was_stopped


class EpochCallback:
    """A scikit-learn callback that calls one function after each epoch.

    Parameters
    ----------
    function : callable
        It takes a copy of the model as it then stands, and returns True to stop training.

    Examples
    --------
    >>> model = MLPClassifier().set_callbacks(EpochCallback(lambda now: now.loss_ < 0.1))
    """

    def __init__(self, function: Callable[[Any], bool | None]) -> None:
        self.function = function

    def setup(self, estimator: Any, context: Any) -> None:
        """Nothing needs setting up."""

    teardown = on_fit_task_begin = setup

    def on_fit_task_end(
        self, estimator: Any, context: Any, *, fitted_estimator: Any = None
    ) -> bool:
        return context.task_name == "epoch" and bool(self.function(fitted_estimator))
