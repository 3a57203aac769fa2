"""Jobs that take one row at a time, in float64, for rules that update after every sample.

The function maps (xp, wide, narrow, data, scalars) to the new wide and narrow state. Both are
lists of arrays with a row for each output unit. A wide array has a column for each feature, like a
perceptron's weights. A narrow one has one column, like its biases. The first data array holds the
features, and the others have one column.

For a sparse row, the function gets only the stored entries and those columns of the wide state.
Both may be padded with columns of zeros, which the function must leave at zero.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ann_accel.backends.compiled import DataFormat, ceil_divide
from ann_accel.backends.eager import ArrayLibrary
from ann_accel.plan.per_sample import Shapes

Floats = NDArray[np.float64]


class PerSampleJob(NamedTuple):
    function: Callable[..., tuple[Sequence[Any], Sequence[Any]]]
    data: Sequence[Any]  # of which the first may be a CSR matrix without duplicates


class EagerRunner:
    """Calls the function on the array library, once for each row."""

    def __init__(self, library: ArrayLibrary, job: PerSampleJob) -> None:
        self._library, self._function = library, job.function
        X, *others = job.data
        self._indptr = getattr(X, "indptr", None)
        if self._indptr is None:
            self._X = library.share(X)
        else:
            self._X, self._indices = library.share(X.data)[None, :], library.share(X.indices)
        self._others = [library.share(array) for array in others]

    def write(self, wide: Any, narrow: Any) -> None:
        """Set the state, from arrays of shape (count, units, columns) and (count, units, 1).

        They are on the library's device, as are those that `read` returns.
        """
        wide, narrow = (self._library.xp.asarray(array, copy=True) for array in (wide, narrow))
        self._wide, self._narrow = ([a[i, ...] for i in range(a.shape[0])] for a in (wide, narrow))

    def read(self) -> tuple[Any, Any]:
        xp = self._library.xp
        wide, narrow = (
            xp.reshape(xp.concat(arrays), (len(arrays), *arrays[0].shape))
            for arrays in (self._wide, self._narrow)
        )
        return wide, narrow

    def run(self, rows: NDArray[np.int64], scalars: Floats) -> None:
        xp = self._library.xp
        for i, numbers in zip(rows.tolist(), scalars.tolist(), strict=True):
            if self._indptr is None:
                x, wide = self._X[i : i + 1, :], self._wide
            else:
                entries = slice(*self._indptr[i : i + 2].tolist())
                x, columns = self._X[:, entries], self._indices[entries]
                wide = [array[:, columns] for array in self._wide]
            data = [xp.astype(a, xp.float64) for a in (x, *(a[i : i + 1, :] for a in self._others))]
            wide, self._narrow = map(list, self._function(xp, wide, self._narrow, data, numbers))
            if self._indptr is None:
                self._wide = wide
            else:
                for array, part in zip(self._wide, wide, strict=True):
                    array[:, columns] = part


class Signature(NamedTuple):
    """The properties that code is compiled for. The numbers of units and of columns may vary."""

    function: Callable[..., Any]
    shapes: Shapes
    sources: tuple[DataFormat, ...]
    lanes: int
    by_column: bool  # whether a vector holds several columns of one unit, or else several units


class Arguments(NamedTuple):
    """The arguments of a native call, as 64-bit integers. Three more follow for each data array.

    Units come in groups that share a vector. Wide array i of group g has its column c at
    wide[i * array_stride + g * group_stride + c * column_stride]. Narrow array i has its vector
    at narrow[(g * count + i) * lanes].
    """

    n_steps: int
    rows: int
    scalars: int
    wide: int
    narrow: int
    groups: int
    columns: int
    array_stride: int
    group_stride: int
    column_stride: int


class NativeRunner:
    """Packs the state and the arguments for compiled code. Each backend subclasses it."""

    def __init__(self, library: ArrayLibrary, job: PerSampleJob) -> None:
        self._library, self._function = library, job.function
        self._data = [library.share(array) for array in job.data]
        self._n_rows = min(array.shape[0] for array in self._data)
        self._sources = tuple(DataFormat.of(array)._replace(width=0) for array in self._data)
        self._data_words: list[int] = []
        for array in self._data:
            if hasattr(array, "indptr"):
                self._data_words += map(self._address, (array.data, array.indptr, array.indices))
            else:
                self._data_words += self._address(array), *array.strides

    def _vectors(self, units: int, sparse: bool) -> tuple[int, bool]:
        """Return a `Signature`'s lanes and by_column."""
        raise NotImplementedError

    def _address(self, array: Any) -> int:
        raise NotImplementedError

    def _call(self, signature: Signature, arguments: NDArray[np.int64]) -> None:
        raise NotImplementedError

    def write(self, wide: Any, narrow: Any) -> None:
        xp = self._library.xp
        n, units, columns = self._shape = wide.shape
        if narrow.shape[1:] != (units, 1) or columns != self._data[0].shape[1]:
            raise IndexError("The state does not fit the job's data.")
        lanes, by_column = self._vectors(units, hasattr(self._data[0], "indptr"))
        self._lanes, self._by_column = lanes, by_column
        if by_column:
            packed = xp.zeros((n, units, ceil_divide(columns, lanes) * lanes))
            packed[..., :columns] = wide
            self._strides = (packed[0].size, packed.shape[2], 1)
            vectors = narrow.repeat(lanes, axis=2)
        else:
            room = ceil_divide(units, lanes) * lanes
            packed, vectors = xp.zeros((columns, n, room)), xp.zeros((len(narrow), room))
            packed[..., :units], vectors[:, :units] = wide.transpose(2, 0, 1), narrow[..., 0]
            self._strides = (room, lanes, n * room)
        vectors = vectors.reshape(len(narrow), -1, lanes).transpose(1, 0, 2).copy()
        self._wide, self._narrow = packed, vectors

    def read(self) -> tuple[Any, Any]:
        _, units, columns = self._shape
        packed, vectors = self._wide, self._narrow.transpose(1, 0, 2)
        if self._by_column:
            return packed[..., :columns].copy(), vectors[..., :1].copy()
        narrow = vectors.reshape(len(vectors), -1, 1)[:, :units]
        return packed[..., :units].transpose(1, 2, 0).copy(), narrow.copy()

    def run(self, rows: NDArray[np.int64], scalars: Floats) -> None:
        rows, scalars = np.ascontiguousarray(rows, np.int64), np.ascontiguousarray(scalars, float)
        if rows.view(np.uint64).max() >= self._n_rows or len(rows) != len(scalars):
            raise IndexError("The steps do not fit the job's data.")
        self._in_use = [*map(self._library.upload, (rows, scalars)), self._wide, self._narrow]
        groups = len(self._narrow)
        addresses = map(self._address, self._in_use)
        arguments = Arguments._make((len(rows), *addresses, groups, self._shape[2], *self._strides))
        words = np.array([*arguments, *self._data_words], np.int64)
        self._call(self._signature(scalars.shape[1]), words)

    def _signature(self, n_scalars: int) -> Signature:
        shapes = Shapes(self._shape[0], self._narrow.shape[1], len(self._data), n_scalars)
        return Signature(self._function, shapes, self._sources, self._lanes, self._by_column)


@contextmanager
def load(library: ArrayLibrary, kind: Callable[..., Any], job: PerSampleJob) -> Iterator[Any]:
    with library.scope(), np.errstate(all="ignore"):
        runner = kind(library, job)
        try:
            yield runner
        finally:
            runner.__dict__.clear()  # Frees GPU memory even if the runner is still referenced.
