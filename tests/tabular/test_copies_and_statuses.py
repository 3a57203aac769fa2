"""Copied rows, status columns and other values that could be taken for something else."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from ann_accel.data.tables import Table
from ann_accel.tabular import features
from ann_accel.tabular.categories import UNSEEN
from ann_accel.tabular.folds import duplicate_groups
from ann_accel.tabular.reader import Reader
from ann_accel.tabular.recipe import Recipe
from ann_accel.tabular.schema_builder import SchemaBuilder

N = 800
ADDRESSES = [f"user{i}@example.org" for i in range(N)]


@pytest.fixture
def random():
    return np.random.default_rng(0)


def answers(random, width, levels, n=N):
    return pd.DataFrame({f"q{j}": random.integers(levels, size=n) for j in range(width)}).map(
        "v{}".format
    )


def surveyed(X, listed=()):
    return SchemaBuilder(Table(X), listed, slice(None))


def sources(X, y):
    return duplicate_groups(surveyed(X).readings, np.asarray(y)[:, None])


@pytest.mark.parametrize(
    ("width", "levels", "has_address", "target", "copied"),
    [
        (4, 6, False, "classes", "all"),
        (6, 6, False, "classes", "all"),
        (0, 0, True, "numbers", "all"),
        (4, 6, True, "classes", "all"),
        (4, 6, False, "classes", "minority"),
        (5, 6, False, "classes", "minority"),
        (6, 6, False, "classes", "resample"),
        (5, 6, True, "classes", "resample"),
        (2, 200, False, "numbers", "resample"),
        (3, 4, False, "numbers", "resample"),
        (4, 8, False, "numbers", "resample"),
        (2, 300, False, "numbers", "minority"),
        (3, 4, False, "numbers", "minority"),
    ],
)
def test_copies_stay_with_their_row(random, width, levels, has_address, target, copied):
    X = answers(random, width, levels)
    X = X.assign(address=ADDRESSES) if has_address else X
    n_ones = 40 if copied == "minority" else N // 2
    y = random.normal(size=N) if target == "numbers" else (np.arange(N) < n_ones).astype(int)
    extra = {
        "all": np.tile(np.arange(N), 4),
        "minority": random.integers(40, size=720),
        "resample": random.integers(N, size=3 * N),
    }
    rows = np.append(np.arange(N), extra[copied])
    found = sources(X.iloc[rows], y[rows])
    assert_array_equal(found, found[rows])


@pytest.mark.parametrize(("width", "levels"), [(1, 300), (2, 30), (3, 4), (4, 6), (8, 2)])
def test_rows_that_repeat_by_chance_are_not_copies(random, width, levels):
    X = answers(random, width, levels, 3000)
    X["group"] = X["q0"].str[-1]
    effect = sum(random.normal(size=levels)[X[q].str[1:].astype(int)] for q in X.columns[:-1])
    noisy = effect + random.normal(size=3000)
    classes = [(effect > 0).astype(int), (effect > 1).astype(int), (noisy > 2).astype(int)]
    for y in (*classes, effect, noisy.round(), noisy.round(2), noisy.round(3).clip(0)):
        assert_array_equal(sources(X, y), np.arange(3000))


def test_many_sales_of_each_described_product_are_not_copies(random):
    rows = random.integers(200, size=3000)
    X = answers(random, 4, 6, 200).assign(name=[f"p{i}" for i in range(200)])
    for y in (random.normal(size=200), random.integers(2, size=200)):
        assert_array_equal(sources(X.iloc[rows], y[rows]), np.arange(3000))


def test_copies_do_not_make_the_means_of_noise_look_real(random):
    rows = np.tile(np.arange(300), 10)
    builder = surveyed(answers(random, 2, 40, 300).iloc[rows])
    y, weight, draws = random.normal(size=(300, 20))[rows], np.ones(3000), np.random.RandomState(0)
    learned, _ = features.learn(builder.parsed, builder.schema, y, weight, rows, Recipe(), draws)
    assert sum(table.shape[1] - 1 for table in learned.means) <= 2  # of 40, by chance


@pytest.mark.parametrize("width", [0, 1, 3])
def test_an_address_is_not_kept_for_rows_that_only_repeat(random, width):
    X = answers(random, width, 6).assign(address=ADDRESSES).iloc[random.integers(N, size=6 * N)]
    builder = surveyed(X)
    builder.forget_rare_categories(np.arange(len(X)))
    assert "example.org" not in str(builder.schema.categories)
    assert "fewer than 5 distinct rows" in builder.notes[0]


def test_the_address_of_many_distinct_rows_is_kept():
    builder = surveyed(pd.DataFrame({"address": ADDRESSES[:20] * 10, "amount": range(200)}))
    builder.forget_rare_categories(np.arange(200))
    assert builder.schema.categories == [sorted(ADDRESSES[:20])]


STATUSES = {
    "words": ["0", "1", "pending", "error", "unknown"],
    "marks": ["1", "2", "3", "-", "*", "**"],
    "a word and gaps": ["0", "1", "pending", None],
    "choices": ["1", "2", "3", "1,2", "1,3", "2,3", "1,20"],
    "many choices": [f"{a},{b}" for a in (1, 2) for b in range(1, 21)],
    "months": ["Jan-20", "Feb-20", "TBD", "pending"],
}


@pytest.mark.parametrize("case", STATUSES)
def test_common_statuses_stay_apart(case):
    builder = surveyed(pd.DataFrame({"c": STATUSES[case] * 8}))
    assert builder.schema.kinds() == {"c": "category"}
    assert builder.schema.categories == [sorted(filter(None, STATUSES[case]))]


@pytest.mark.parametrize(
    "values",
    [
        ["1", "2", "3", "unknown"] * 20,
        ["1", "1.0", "2", "?", "n/a", None] * 20,
        ["1,5", "2,5", "3"] * 20 + ["error", "unknown"],
    ],
)
def test_a_few_numbers_stay_numbers_if_nothing_common_is_merged(values):
    assert surveyed(pd.DataFrame({"c": values})).schema.kinds() == {"c": "number"}


@pytest.mark.parametrize("convert", [pd.DataFrame, pa.table])
@pytest.mark.parametrize("kind", ["number", "time"])
def test_a_categorical_type_whose_text_hardly_repeats_is_read(convert, kind):
    days = pd.date_range("2020-01-01", periods=100).strftime("%d/%m/%Y")
    plain = pd.DataFrame({"c": days if kind == "time" else [f"{i},000.5" for i in range(1, 101)]})
    X, expected = convert(plain.astype("category")), surveyed(plain).readings.numbers
    builder = surveyed(X)
    assert builder.schema.kinds() == {"c": kind}
    assert_array_equal(Reader(builder.schema, Table(X), "the model").read().numbers, expected)
    assert surveyed(X, [0]).schema.kinds() == {"c": "category"}
    repeated = pd.concat([plain] * 5).astype("category")
    assert surveyed(repeated).schema.kinds() == {"c": "category"}


@pytest.mark.parametrize(
    ("usual", "sentinel", "far"),
    [
        (list(range(100)), 999_999, -50),
        (list(range(100)), -9999, 150),
        ([f"2020-01-{day:02}" for day in range(1, 31)], "9999-12-31", "2019-01-01"),
    ],
)
def test_a_sentinel_does_not_widen_the_margin_of_the_range(usual, sentinel, far):
    X = pd.DataFrame({"c": [*usual, sentinel]})
    schema = surveyed(X).schema
    for later, n_notes in ((X, 0), (pd.DataFrame({"c": [far]}), 1)):
        reader = Reader(schema, Table(later), "the model")
        reader.read()
        assert sum("far outside" in note for note in reader.notes) == n_notes


@pytest.mark.parametrize(("first", "later"), ["df", "fd", "qf", "fq"])
def test_large_codes_keep_their_category_in_float32(random, first, later):
    codes = random.integers(10**8, 10**9, size=(50, 1))
    builder = surveyed(codes.astype(first), [0])
    reader = Reader(builder.schema, Table(codes.astype(later)), "the model")
    assert_array_equal(reader.read().codes, builder.parsed.codes)


def test_a_large_code_does_not_get_a_neighbours_category():
    schema = surveyed(np.array([[2**30 + 1], [2**30 + 2], [2**29 + 1]]), [0]).schema
    for later in (np.array([[2**29]]), np.array([[2**30]], "f")):
        assert Reader(schema, Table(later), "the model").read().codes[0, 0] == UNSEEN


def test_absent_zarr_chunks_are_named(tmp_path):
    zarr = pytest.importorskip("zarr")
    X = zarr.create_array(tmp_path / "X", data=np.ones((30, 2)), chunks=(10, 2))
    Table(X)
    (tmp_path / "X/c/1/0").unlink()
    with pytest.warns(UserWarning, match="1 of the 3 Zarr chunks of X_val.*rows 10 to 19"):
        Table(X, "X_val")
