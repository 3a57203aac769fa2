"""Saves a fit at the ends of epochs, and resumes it with the same bits."""

import hashlib
import json
import os
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ann_accel import files
from ann_accel.datasets.dataset import Dataset, add_to_digest
from ann_accel.datasets.sampler import Sampler, SamplerState
from ann_accel.io import storage
from ann_accel.process_group import ProcessGroup
from ann_accel.training.state import History, HostArrays, OptimizerState, TrainState

KIND = "checkpoint"


class Checkpoint:
    """One file for all ranks, which only rank 0 touches. A file from any other fit is refused.

    Parameters
    ----------
    path : str or path-like
    seconds : float
        The least time between two saves, but for the last.
    model_name : str
    settings : dict of str
        With the name and the data, these identify the fit.
    group : ProcessGroup
    """

    def __init__(
        self,
        path: storage.PathLike,
        seconds: float,
        model_name: str,
        settings: dict[str, str],
        group: ProcessGroup,
    ) -> None:
        self._path = Path(os.fsdecode(path)).resolve()
        self._seconds, self._model_name, self._settings = seconds, model_name, settings
        self._group, self._last_save = group, time.monotonic()
        self._identity: dict[str, Any] = {}
        if not group.rank and not os.access(self._path.parent, os.W_OK | os.X_OK):
            raise OSError(f"The checkpoint's folder {self._path.parent} is missing or read-only.")

    def resume(self, state: TrainState, dataset: Dataset, is_new: bool) -> None:
        """Bring the state to where this fit had got to, if it has been saved."""
        start = [] if is_new else state.arrays()
        if saved := self._read(dataset, start):
            state.parameters = dict(zip(state.parameters, saved["parameters"], strict=True))
            state.optimizer = OptimizerState(**saved["optimizer"])
            state.history = History(**saved["history"] | {"has_updated": False})
            state.random = SamplerState(**saved["samplers"][self._group.rank])

    def save_if_due(
        self,
        state: TrainState,
        sampler: Sampler,
        fetch: Callable[[], tuple[HostArrays, dict[str, HostArrays]]],
        is_last: bool,
    ) -> None:
        """`fetch` brings the current parameters and moments from the device."""
        is_due = is_last or time.monotonic() - self._last_save >= self._seconds
        if not self._group.broadcast(is_due):
            return
        samplers = self._group.all_gather(sampler.state().for_saving())
        if not self._group.rank:
            parameters, moments = fetch()
            self._write(
                parameters=parameters,
                optimizer=vars(state.optimizer) | {"moments": moments},
                history=vars(state.history),
                samplers=samplers,
            )
        self._last_save = time.monotonic()

    def ensemble_seeds(
        self, seeds: list[int], dataset: Dataset, start: HostArrays
    ) -> tuple[list[int], str]:
        """Return the seeds of an ensemble's first attempt, and a token for its members' files."""
        if saved := self._read(dataset, start):
            return saved["seeds"], saved["token"]
        token = uuid.uuid4().hex[:8]
        if not self._group.rank:
            self._write(seeds=seeds, token=token)
        return self._group.broadcast((seeds, token))

    def _write(self, **content: Any) -> None:
        storage.write(self._path, KIND, {"identity": self._identity, **content})

    def _read(self, dataset: Dataset, start: HostArrays) -> dict[str, Any] | None:
        """Return the file's content, if there is a file. `start` is what a warm fit starts from."""
        group, digest = self._group, self._digest(dataset, start)
        self._identity = group.broadcast(self._settings) | {"data": group.all_gather(digest)}
        found = not group.rank and self._path.exists()
        saved = group.broadcast(storage.read(self._path, KIND) if found else None)
        theirs = saved["identity"] if saved else self._identity
        # A setting that a later version has added cannot have been in use.
        if different := [name for name in theirs if theirs[name] != self._identity.get(name)]:
            details = [
                f"{name}={theirs[name]}" if name in self._settings else "other data or weights"
                for name in different
            ]
            raise ValueError(
                f"The checkpoint {self._path} is from a fit with {', '.join(details)}. It has been "
                "left as it is. To start again, delete it or choose another path."
            )
        if not group.rank:
            files.remove_leftovers(self._path)
        return saved

    def _digest(self, dataset: Dataset, start: HostArrays) -> str:
        """Hash what the fit depends on besides its settings. Released files rely on these bytes."""
        digest = dataset.digest()
        if dataset.validation:
            add_to_digest(digest, dataset.validation)
        for array in start:
            digest.update(hashlib.sha256(array.tobytes()).digest())
        labels = getattr(dataset.encoder, "classes", None), dataset.feature_names
        names = [np.asarray(() if each is None else each).tolist() for each in labels]
        digest.update(json.dumps([self._model_name, names], default=str).encode())
        return digest.hexdigest()
