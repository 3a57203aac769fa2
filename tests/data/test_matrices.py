"""However X is held, it gives the model that a plain array gives, and is left as it was."""

import copy
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

pl = pytest.importorskip("polars")

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

NAMES = ["a", "b", "c"]


class Tensor:
    """Offers what the CPU tensors of deep learning libraries offer."""

    def __init__(self, array):
        self._array, self.shape = array, array.shape

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self._array, dtype, copy=copy)


@pytest.fixture
def check(regressor, y, assert_same_model):
    """Checks that `given` trains and predicts as the array `clean` does."""

    def compare(given, clean):
        model, reference = regressor().fit(given, y), regressor().fit(clean, y)
        assert_same_model(model, reference)
        expected = reference.predict(clean)
        tolerance = 500 * np.finfo(expected.dtype).eps
        assert_allclose(model.predict(given), expected, atol=tolerance, strict=True)
        return model

    return compare


def read_only(X):
    return np.frombuffer(X.tobytes()).reshape(X.shape)


def unaligned(X):
    return np.frombuffer(b"\0" + X.tobytes(), offset=1).reshape(X.shape)


def record_field(X):
    records = np.zeros(X.shape, [("flag", "u1"), ("value", "f8")])
    records["value"] = X
    return records["value"]


LAYOUTS = {
    "C order": np.copy,
    "Fortran order": np.asfortranarray,
    "every other row": lambda X: X.repeat(2, axis=0)[::2],
    "every other column": lambda X: X.repeat(2, axis=1)[:, ::2],
    "negative strides": lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
    "read-only": read_only,
    "unaligned": unaligned,
    "field of records": record_field,
    "mask that hides nothing": lambda X: np.ma.array(X.copy(), mask=False),
    "matrix": lambda X: X.copy().view(np.matrix),
    "objects": lambda X: X.astype(object),
    "lists": np.ndarray.tolist,
    "tuples of integers": lambda X: tuple(map(tuple, X.astype(int).tolist())),
    "list of arrays": lambda X: list(X.copy()),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(check, X, layout):
    given = LAYOUTS[layout](X)
    check(given, X)
    assert_array_equal(np.asarray(given), X)


@pytest.mark.parametrize("part", [np.s_[:1], np.s_[:, :1]], ids=["row", "column"])
def test_zero_strides(check, X, part):
    given = np.broadcast_to(X[part], X.shape)
    check(given, given.copy())


def test_a_memory_mapped_file(check, X, tmp_path):
    np.save(tmp_path / "X.npy", X)
    check(np.load(tmp_path / "X.npy", mmap_mode="r"), X)


@pytest.mark.parametrize("swapped", [False, True], ids=["native", "swapped"])
@pytest.mark.parametrize("code", "?bhilqBHILQefdg")
def test_dtypes_and_byte_orders(check, X, code, swapped):
    dtype = np.dtype(code).newbyteorder("S") if swapped else np.dtype(code)
    given = (X if dtype.kind in "ub" else X - 2).astype(dtype)
    before = given.tobytes()
    check(given, given.astype(np.float32 if code == "f" else np.float64))
    assert given.tobytes() == before


@pytest.mark.parametrize("code", "bhiqBHIQ")
def test_the_ends_of_each_integer_range(regressor, X, y, code):
    model, limits = regressor().fit(X, y), np.iinfo(code)
    given = np.array([[limits.max, 0, 1], [1, limits.min, limits.max]], code)
    assert_allclose(model.predict(given), model.predict(given.astype(np.float64)), rtol=1e-12)


def frame(X):
    return pd.DataFrame(X, columns=NAMES, index=np.arange(60)[::-1])


def arrow_table(X):
    return pa.table(dict(zip(NAMES, X.T, strict=True)))


TABLES = {
    "pandas": frame,
    "pandas nullable": lambda X: frame(X).astype(X.dtype.name.capitalize()),
    "pandas Arrow": lambda X: frame(X).astype(f"{X.dtype.name}[pyarrow]"),
    "pandas sparse": lambda X: frame(X).astype(pd.SparseDtype(X.dtype, 0)),
    "polars": lambda X: pl.DataFrame(X, schema=NAMES),
    "Arrow": arrow_table,
    "Arrow in chunks": lambda X: pa.concat_tables([arrow_table(X[:7]), arrow_table(X[7:])]),
    "Arrow record batch": lambda X: arrow_table(X).to_batches()[0],
}


@pytest.mark.parametrize("dtype", ["float64", "float32", "int64"])
@pytest.mark.parametrize("table", TABLES)
def test_tables_keep_their_precision(check, X, table, dtype):
    given = TABLES[table](X.astype(dtype))
    check(given, X.astype(np.float32 if dtype == "float32" else np.float64))
    assert given.equals(TABLES[table](X.astype(dtype)))


@pytest.mark.parametrize("table", ["pandas", "polars", "Arrow"])
def test_tables_give_their_column_names(regressor, X, y, table):
    model = regressor().fit(TABLES[table](X), y)
    assert model.feature_names_in_.tolist() == NAMES
    assert not hasattr(model.fit(X, y), "feature_names_in_")


MIXED = {
    "pandas": lambda X: frame(X).astype({"a": bool, "b": "int8", "c": "float64"}),
    "nullable": lambda X: frame(X).astype({"a": "boolean", "b": "UInt8", "c": "Float64"}),
    "pandas Arrow": lambda X: frame(X).astype({"a": "bool[pyarrow]", "b": "int32[pyarrow]"}),
    "categories and objects": lambda X: frame(X).astype({"a": "category", "b": object}),
    "polars": lambda X: pl.DataFrame(X, schema=NAMES).cast({"a": pl.Boolean, "b": pl.Int16}),
    "Arrow": lambda X: pa.table({"a": X[:, 0] > 0, "b": X[:, 1].astype("i2"), "c": X[:, 2]}),
}


@pytest.mark.parametrize("table", MIXED)
def test_columns_of_different_types(check, X, table):
    X[:, 0] = X[:, 0] > 1
    check(MIXED[table](X), X)


@pytest.mark.parametrize("dtype", ["float64", "float32", "uint8"])
@pytest.mark.parametrize("kind", ["stand-in", "torch"])
def test_tensors_keep_their_precision(check, X, kind, dtype):
    wrap = Tensor if kind == "stand-in" else pytest.importorskip("torch").from_numpy
    memory = X.astype(dtype)
    check(wrap(memory), X.astype(np.float32 if dtype == "float32" else np.float64))
    assert_array_equal(memory, X)


@pytest.mark.parametrize("container", ["array", "matrix"])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "lil", "dok", "bsr"])
def test_sparse_formats(check, X, layout, container):
    check(getattr(scipy.sparse, f"{layout}_{container}")(X), X)


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint64", "bool"])
def test_sparse_dtypes(check, X, dtype):
    dense = X.astype(dtype)
    check(scipy.sparse.csr_array(dense), dense if dtype == "float32" else dense.astype(float))


def untidy_csr(X, fault):
    matrix = scipy.sparse.csr_array(X)
    if fault == "int64 indices":
        matrix.indices, matrix.indptr = matrix.indices.astype("i8"), matrix.indptr.astype("i8")
    elif fault == "unsorted":
        flipped = scipy.sparse.csr_array(X[:, ::-1])
        matrix = scipy.sparse.csr_array((flipped.data, 2 - flipped.indices, flipped.indptr))
    elif fault == "duplicates":
        halves = (matrix.data.repeat(2) / 2, matrix.indices.repeat(2), matrix.indptr * 2)
        matrix = scipy.sparse.csr_array(halves)
    elif fault == "stored zeros":
        matrix = scipy.sparse.csr_array(X + 1)
        matrix.data -= 1
    elif fault == "strided":
        matrix.data, matrix.indices = matrix.data.repeat(2)[::2], matrix.indices.repeat(2)[::2]
    return matrix


@pytest.mark.parametrize("writeable", [True, False])
@pytest.mark.parametrize(
    "fault", ["int64 indices", "unsorted", "duplicates", "stored zeros", "strided"]
)
def test_untidy_csr_is_read_as_it_is(check, X, fault, writeable):
    X[[0, 30, 59]] = 0
    given = untidy_csr(X, fault)
    before = copy.deepcopy(given)
    for part in ("data", "indices", "indptr"):
        getattr(given, part).flags.writeable = writeable
    check(given, X)
    for part in ("data", "indices", "indptr"):
        assert_array_equal(getattr(given, part), getattr(before, part), strict=True)


def test_a_sparse_matrix_with_no_entries(check, X):
    check(scipy.sparse.csr_array(X.shape), np.zeros_like(X))


def test_a_model_keeps_no_hold_on_its_data(regressor, X, y):
    weight = np.ones(60)
    model = regressor().fit(X, y, weight)
    before = pickle.dumps(model)
    X[:], y[:], weight[:] = -1, -1, -1
    assert pickle.dumps(model) == before
