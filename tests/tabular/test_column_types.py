"""How raw tables are read, at fit and afterwards."""

import datetime
import decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ann_accel
from ann_accel import TabularRegressor

random, N = np.random.default_rng(0), 200
DAYS = pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(0, 900 * 24, N), "h")
FRAME = pd.DataFrame(
    {
        "size": random.normal(size=N).round(3),
        "count": pd.array(random.integers(0, 9, N), "Int64"),
        "city": random.choice(["Oslo", "São Paulo", "NA", "nan"], N),
        "zip": random.choice(["00501", "02134", "90210"], N),
        "grade": pd.Categorical(random.choice([3, 1, 2], N)),
        "paid": pd.array(random.random(N) < 0.5, "boolean"),
        "day": DAYS,
        "sent": DAYS.tz_localize("UTC").tz_convert("Asia/Tokyo"),
        "wait": pd.to_timedelta(random.integers(0, 99, N), "m"),
        "same": 7,
        "empty": np.nan,
    }
)
Y = FRAME["size"].to_numpy() + (FRAME["city"] == "Oslo").to_numpy() + (DAYS.day_of_week > 4)
FRAME = FRAME.assign(
    **{name: FRAME[name].mask(np.arange(N) % 17 == i) for i, name in enumerate(FRAME.columns[:9])}
)
QUICK = {"n_ensemble": 1, "max_iter": 4, "hidden_layer_sizes": 8, "random_state": 0}


@pytest.fixture(scope="module")
def model():
    return TabularRegressor(**QUICK).fit(FRAME, Y)


def test_each_kind_is_recognised(model):
    kinds = (
        ["number"] * 2 + ["category"] * 3 + ["number", "time", "time", "number"] + ["ignored"] * 2
    )
    assert model.column_kinds_ == dict(zip(FRAME.columns, kinds, strict=True))


LIBRARIES = {
    "pandas": lambda frame: frame,
    "pandas on Arrow": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda frame: frame.astype(object),
    "arrow": lambda frame: pa.Table.from_pandas(frame, preserve_index=False),
    "polars": lambda frame: pl.from_pandas(frame.astype({"grade": "Int64"})),
}


@pytest.mark.parametrize("library", LIBRARIES)
def test_every_library_gives_the_same_model_and_answers(model, library):
    table, expected = LIBRARIES[library](FRAME), model.predict(FRAME)
    other = TabularRegressor(**QUICK, categorical_features=["grade"]).fit(table, Y)
    assert_array_equal(other.predict(FRAME), expected)
    assert_array_equal(model.predict(table), expected)
    assert_allclose(
        [model.predict(table[i : i + 1])[0] for i in range(12)], expected[:12], atol=1e-5
    )
    assert_allclose(model.predict(table[:12]), expected[:12], atol=1e-5)


def test_columns_are_matched_by_name(model):
    shuffled = FRAME[FRAME.columns[::-1]].drop(columns="same").assign(extra="x")
    assert_array_equal(model.predict(shuffled), model.predict(FRAME))
    assert_array_equal(model.predict(FRAME.to_numpy()), model.predict(FRAME))
    with pytest.raises(ValueError, match=r"lacks the columns \['zip'\]"):
        model.predict(FRAME.drop(columns="zip"))
    with pytest.raises(ValueError, match="several columns named 'size'"):
        model.predict(FRAME[[*FRAME.columns, "size"]])


def text(column, blank):
    return column.astype(object).map(lambda value: blank if pd.isna(value) else f"{value}")


CONVERTIBLE = {
    "numbers as text": ("size", lambda c: text(c, " ")),
    "decimals": ("size", lambda c: c.map(lambda v: None if v != v else decimal.Decimal(f"{v}"))),
    "whole floats": ("count", lambda c: c.astype(float)),
    "codes as numbers": ("zip", lambda c: c.astype(float)),
    "categories as text": ("grade", lambda c: text(c.astype(float), "")),
    "text as categories": ("city", lambda c: c.astype("category")),
    "truths as text": ("paid", lambda c: text(c, None)),
    "truths as numbers": ("paid", lambda c: c.astype(float)),
    "dates as text": ("day", lambda c: text(c, "")),
    "another unit": ("day", lambda c: c.astype("datetime64[s]")),
    "another zone": ("sent", lambda c: c.dt.tz_convert("America/Lima")),
}
AMBIGUOUS = {
    "words for numbers": ("size", "large"),
    "a list for numbers": ("size", "1,5,7"),
    "a time of day for numbers": ("size", "10:30"),
    "dates for numbers": ("count", datetime.date(2020, 1, 1)),
    "numbers for durations": ("wait", 5),
    "durations for numbers": ("count", pd.Timedelta(days=1)),
    "codes for words": ("city", 2),
    "numbers for dates": ("day", 20200101),
    "day or month first": ("day", "01/02/2020"),
    "a zone gained": ("day", FRAME["sent"]),
    "a zone lost": ("sent", FRAME["day"]),
}


@pytest.mark.parametrize("rows", [slice(None), slice(12)])
@pytest.mark.parametrize("case", CONVERTIBLE)
def test_a_changed_type_is_converted(model, case, rows):
    name, convert = CONVERTIBLE[case]
    changed = FRAME.assign(**{name: convert(FRAME[name])})
    assert_array_equal(model.predict(changed[rows]), model.predict(FRAME[rows]))


@pytest.mark.parametrize("rows", [slice(None), slice(1)])
@pytest.mark.parametrize("case", AMBIGUOUS)
def test_or_refused_by_name(model, case, rows):
    name, value = AMBIGUOUS[case]
    with pytest.raises(ValueError, match=f"Column '{name}' held"):
        model.predict(FRAME.assign(**{name: value})[rows])


@pytest.mark.parametrize("name", FRAME.columns)
def test_any_column_may_be_all_missing(model, name):
    answers = [model.predict(FRAME.assign(**{name: gap})) for gap in (None, np.nan, pd.NA)]
    assert np.isfinite(answers).all()
    assert_array_equal(answers[1:], answers[:-1])


def test_the_unfamiliar_gets_a_sane_answer_and_a_warning(model):
    with pytest.warns(UserWarning, match=r"'city'.*\['Atlantis'\]"):
        assert abs(model.predict(FRAME.assign(city="Atlantis"))).max() < abs(Y).max()
    for far in (1e30, np.inf):
        with pytest.warns(UserWarning, match="far outside.*'size'"):
            answers = model.predict(FRAME.assign(size=far))
        assert_array_equal(answers, model.predict(FRAME.assign(size=FRAME["size"].max())))
    with pytest.warns(UserWarning, match="far outside.*column 'day'"):
        model.predict(FRAME.assign(day=pd.Timestamp("2100-01-01")))


@pytest.mark.parametrize("listed", [["count"], [1], np.arange(11) == 1])
def test_categorical_features_overrides(listed):
    model = TabularRegressor(**QUICK, categorical_features=listed).fit(FRAME, Y)
    assert model.column_kinds_["count"] == "category"


@pytest.mark.parametrize("listed", [["absent"], [11], [True]])
def test_categorical_features_must_be_columns(listed):
    with pytest.raises(ValueError, match="categorical_features"):
        TabularRegressor(categorical_features=listed).fit(FRAME, Y)


def test_text_that_is_numbers_or_dates_is_read_so_at_fit(model):
    as_text = FRAME.assign(size=text(FRAME["size"], "?"), day=text(FRAME["day"], ""))
    assert_array_equal(
        TabularRegressor(**QUICK).fit(as_text, Y).predict(FRAME), model.predict(FRAME)
    )


def test_a_record_batch_is_matched_by_name(model):
    batch = pa.RecordBatch.from_pandas(FRAME[FRAME.columns[::-1]])
    assert_array_equal(model.predict(batch), model.predict(FRAME))


CODES = np.arange(N) % 4
DATES = pd.Timestamp("2020") + pd.to_timedelta(CODES, "D")


@pytest.mark.parametrize(
    ("values", "later", "listed"),
    [
        (DATES, DATES.astype("M8[s]"), [0]),
        (DATES, DATES.astype(str), [0]),
        (pd.to_timedelta(CODES, "D"), None, [0]),
        (pd.to_timedelta(CODES * 100, "ns"), None, None),
        (CODES + 501, [f"00{code + 501}" for code in CODES], [0]),
        ((CODES / 10).astype("f"), CODES / 10, [0]),
        (CODES + 2**60, None, None),
        (np.array(["NA", "None", "-", "?"])[CODES], None, None),
        (np.array([0, 1e-50, 1, 1e300])[CODES], None, None),
        (np.array([-999999999, 0.1, 0.2, 0.3])[CODES], None, None),
    ],
)
def test_distinct_values_stay_apart_in_tables_of_any_size(values, later, listed):
    X, y = pd.DataFrame({DATES[0]: values}), CODES // 2
    model = TabularRegressor(n_ensemble=1, categorical_features=listed, random_state=0).fit(X, y)
    X = X if later is None else pd.DataFrame({DATES[0]: later})
    assert_allclose(model.predict(X), y, atol=0.2)
    assert_allclose(model.predict(X[:4]), model.predict(X)[:4], atol=1e-5)


def test_a_stray_word_among_numbers_is_a_gap(model, tmp_path):
    stray = FRAME.astype({"size": object})
    stray.loc[17, "size"] = "unknown"
    with pytest.warns(UserWarning, match=r"'size'.*\['unknown'\]"):
        other = TabularRegressor(**QUICK, categorical_features=FRAME.columns[4:5]).fit(stray, Y)
    other.save(tmp_path / "model")
    assert_array_equal(ann_accel.load(tmp_path / "model").predict(stray), model.predict(FRAME))
