"""Which columns a schema takes for categories, and the pickle of an old schema."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from ann_accel.data.tables import Table
from ann_accel.tabular.parser import TableParser

STATUSES = {
    "words": ["0", "1", "pending", "error", "unknown"],
    "marks": ["1", "2", "3", "-", "*", "**"],
    "a word and gaps": ["0", "1", "pending", None],
    "choices": ["1", "2", "3", "1,2", "1,3", "2,3", "1,20"],
    "many choices": [f"{a},{b}" for a in (1, 2) for b in range(1, 21)],
    "months": ["Jan-20", "Feb-20", "TBD", "pending"],
}


@pytest.mark.parametrize("case", STATUSES)
def test_common_statuses_stay_apart(infer, case):
    builder = infer(pd.DataFrame({"c": STATUSES[case] * 8}))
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
def test_a_few_numbers_stay_numbers_if_nothing_common_is_merged(infer, values):
    assert infer(pd.DataFrame({"c": values})).schema.kinds() == {"c": "number"}


@pytest.mark.parametrize("convert", [pd.DataFrame, pa.table])
@pytest.mark.parametrize("kind", ["number", "time"])
def test_a_categorical_type_whose_text_hardly_repeats_is_read(infer, convert, kind):
    days = pd.date_range("2020-01-01", periods=100).strftime("%d/%m/%Y")
    plain = pd.DataFrame({"c": days if kind == "time" else [f"{i},000.5" for i in range(1, 101)]})
    X, expected = convert(plain.astype("category")), infer(plain).parsed.numbers
    builder = infer(X)
    assert builder.schema.kinds() == {"c": kind}
    assert_array_equal(TableParser(builder.schema, Table(X), "the model").read().numbers, expected)
    assert infer(X, [0]).schema.kinds() == {"c": "category"}
    repeated = pd.concat([plain] * 5).astype("category")
    assert infer(repeated).schema.kinds() == {"c": "category"}


def test_the_first_releases_schema_and_features_open_from_a_pickle():
    """They were pickled after a prediction, with their caches, beside the matrix that they made."""
    file = Path(__file__).parents[1] / "io/formats/0.1-schema-and-features.pickle"
    schema, encoder, cells, expected = pickle.loads(file.read_bytes())
    parsed = TableParser(schema, Table(np.array(cells, object)), "the model").read()
    assert_array_equal(encoder.matrix(parsed, expected.dtype), expected)
