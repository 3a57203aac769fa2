"""What the trainer needs of a dataset, and the dataset that is held in memory."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from ann_accel.backends import Backend
from ann_accel.data.matrices import chunks
from ann_accel.datasets.encoders import Encoder, RegressionEncoder
from ann_accel.datasets.examples import Examples
from ann_accel.datasets.sampler import ArraySampler, RandomSource, Sampler
from ann_accel.datasets.split import Rows, Split
from ann_accel.forking import cached_property


class Dataset(ABC):
    """The rows of one fit, checked and encoded. The members of an ensemble share it.

    Attributes
    ----------
    examples : Examples
        All the rows if it `is_in_memory`, and otherwise a few that show their kind.
    n_rows, n_dropped : int
        The rows that are trained or validated on, and those that missing="drop" has left out.
    encoder : Encoder
    validation : Examples or None
        Rows that the caller has set aside for validation.
    feature_names : sequence of str or None
    median_share : float or None
        The share of the rows that medians are taken from, if they are not all in one place.
    warnings : sequence of Warning
        What to tell the user about the data, once the fit has succeeded.
    """

    examples: Examples
    n_rows: int
    encoder: Encoder
    n_dropped = 0
    is_in_memory = True
    validation: Examples | None = None
    feature_names: NDArray[Any] | None = None
    median_share: float | None = None
    warnings: Sequence[Warning] = ()

    @abstractmethod
    def sampler(self, validation_fraction: float | None, random: RandomSource) -> Sampler:
        """Hold out a fraction of the rows, if any, and return the sampler of the others."""

    @abstractmethod
    def digest(self) -> "hashlib._Hash":
        """Return a new SHA-256 of the rows, by which a checkpoint recognises them."""

    def for_device(self, backend: Backend) -> "Dataset | None":
        """Return the rows in a form that a device has room for, or None if there is none."""
        return self


class ArrayDataset(Dataset):
    """Rows in memory, or in a mapped file.

    Parameters
    ----------
    examples : Examples
        With y encoded.
    encoder : Encoder, optional
    strata : ndarray, optional
        Class numbers, whose shares a random validation split keeps.
    held_out : ndarray, optional
        The rows to validate on, in place of a random split.
    """

    stream_to: Callable[[Backend], Dataset] | None = None  # reads the data again, for a GPU

    def __init__(
        self,
        examples: Examples,
        encoder: Encoder | None = None,
        strata: Rows | None = None,
        held_out: Rows | None = None,
    ) -> None:
        self.examples, self.n_rows = examples, examples.n_rows
        self.encoder = encoder or RegressionEncoder()
        self._strata, self._held_out = strata, held_out

    def sampler(self, validation_fraction: float | None, random: RandomSource) -> Sampler:
        strata = None if validation_fraction is None else self._strata
        split = Split(self.n_rows, validation_fraction, strata, self._held_out)
        return ArraySampler(self.examples, split, random)

    def digest(self) -> "hashlib._Hash":
        return self._digest.copy()

    @cached_property
    def _digest(self) -> "hashlib._Hash":
        """An ensemble asks for it before its members' threads start, and they only copy it."""
        digest = hashlib.sha256()
        add_to_digest(digest, self.examples)
        return digest

    def for_device(self, backend: Backend) -> Dataset | None:
        X = self.examples.X
        size = X.data.nbytes + X.indices.nbytes if hasattr(X, "nnz") else X.nbytes
        if size <= backend.room_for_data():
            return self
        streamed = self.stream_to(backend) if self.stream_to else self
        return None if streamed.is_in_memory else streamed


def add_to_digest(digest: "hashlib._Hash", examples: Examples) -> None:
    """Hash the numbers in some rows, however they lie in memory."""
    arrays = examples.data if examples.bounds is None else [*examples.data, examples.bounds]
    for array in arrays:
        is_sparse = scipy.sparse.issparse(array)
        parts = [array.indptr, array.indices, array.data] if is_sparse else [array]
        for part in parts:
            digest.update(f"{part.dtype} {part.shape[1:]}".encode())
            for _, chunk in chunks(part):
                digest.update(np.ascontiguousarray(chunk).data)
