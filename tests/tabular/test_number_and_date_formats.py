"""Numbers and dates as people write them are read as the clean column is."""

import datetime
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ann_accel
from ann_accel import TabularRegressor
from ann_accel.data.tables import Table
from ann_accel.tabular.parser import TableParser
from ann_accel.tabular.schema_builder import SchemaBuilder

random, N = np.random.default_rng(0), 240
QUICK = {"n_ensemble": 1, "max_iter": 3, "hidden_layer_sizes": 8, "random_state": 0}
MONEY = random.normal(500, 1500, N).round(2)
LARGE = random.integers(10**4, 10**8, N).astype(float)
WHOLE = np.where(np.arange(N) % 30, random.integers(0, 1000, N), 1000 + np.arange(N) // 6 * 5) * 1.0
SHARES = random.uniform(0, 90, N).round(1)
DAYS = pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(0, 1500, N), "D")
BIRTHS = pd.Timestamp("1940-01-01") + pd.to_timedelta(random.integers(0, 24_000, N), "D")
MONTHS, QUARTERS = (DAYS.to_period(unit).to_timestamp() for unit in "MQ")
MINUTES = random.integers(0, 1440, N)
TIMES = DAYS + pd.to_timedelta(MINUTES, "m")
INSTANTS = TIMES.tz_localize("UTC")
CLOCKS = np.array(TIMES.time)
GERMAN = "Januar Februar März April Mai Juni Juli August September Oktober November Dezember"


def numbers(values, layout, marks=",."):
    return values, [layout.format(v).translate(str.maketrans(",.", marks)) for v in values]


def dates(values, layout, zone=None):
    return values, list((values.tz_convert(zone) if zone else values).strftime(layout))


SPELLINGS = {
    "1,234.50": numbers(MONEY, "{:,.2f}"),
    "1234,50": numbers(MONEY, "{:.2f}", ".,"),
    "1.234,50": numbers(MONEY, "{:,.2f}", ".,"),
    "1 234,50": numbers(MONEY, "{:,.2f}", "\u202f,"),
    "1'234.50": numbers(MONEY, "{:,.2f}", "'."),
    "12,345,678": numbers(LARGE, "{:,.0f}"),
    "12.345.678": numbers(LARGE, "{:,.0f}", ".,"),
    "a few like 1,003": numbers(WHOLE, "{:,.0f}"),
    "a few like 1.030": numbers(WHOLE, "{:,.0f}", ".,"),
    "$-1,234.50": numbers(MONEY, "${:,.2f}"),
    "1.234,50 €": numbers(MONEY, "{:,.2f}\u00a0€", ".,"),
    "EUR 12.50": numbers(MONEY, "EUR {:.2f}"),
    "R$ 12,50": numbers(MONEY, "R$ {:.2f}", ".,"),
    "($12.50)": (MONEY, [f"${v:.2f}" if v > 0 else f"(${-v:.2f})" for v in MONEY]),
    "12.50-": (MONEY, [f"{abs(v):.2f}{'-' * (v < 0)}" for v in MONEY.tolist()]),
    "a minus sign": (MONEY, [f"{v:.2f}".replace("-", "\u2212") for v in MONEY]),
    "12.5%": numbers(SHARES, "{}%"),
    "12,5 %": numbers(SHARES, "{} %", ".,"),
    "12.5 kg": numbers(SHARES, "{} kg"),
    "14:30": (CLOCKS, list(TIMES.strftime("%H:%M"))),
    "02:30:00 PM": (CLOCKS, list(TIMES.strftime("%I:%M:%S %p"))),
    "0 days 14:30:00": (TIMES - DAYS, [str(each) for each in TIMES - DAYS]),
    **{
        layout: dates(DAYS, layout)
        for layout in (
            *("%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%Y/%m/%d", "%d/%m/%y", "%m/%d/%y"),
            *("%y-%m-%d", "%d %b %Y", "%B %d, %Y", "%d-%b-%y", "%a, %d %b %Y", "%d%b%Y"),
            "%Y年%m月%d日",
        )
    },
    "1/2/2020": (DAYS, [f"{day.month}/{day.day}/{day.year}" for day in DAYS]),
    "3. März 2020": (DAYS, [f"{d.day}. {GERMAN.split()[d.month - 1]} {d.year}" for d in DAYS]),
    "births with short years": dates(BIRTHS, "%d-%b-%y"),
    **{each: dates(MONTHS, each) for each in ("%Y-%m", "%m/%Y", "%b %Y", "%b-%y", "%d/%m/%Y ")},
    "2020Q1": (QUARTERS, list(DAYS.to_period("Q").astype(str))),
    **{each: dates(TIMES, each) for each in ("%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M %p", "%c")},
    **{
        layout: dates(TIMES, layout)
        for layout in ("%H:%M %d/%m/%Y", "%Y%m%dT%H%M%S", "%d-%b-%y %I.%M.%S %p", "%F %Hh%M")
    },
    **{each: (CLOCKS, list(TIMES.strftime(each))) for each in ("%Hh%M", "%H:%M Uhr")},
    "Sat 14/09/2019": dates(DAYS, "%a %d/%m/%Y"),
    "09.2019": dates(MONTHS, "%m.%Y"),
    "a day with an offset": dates(DAYS.tz_localize("Etc/GMT-2"), "%Y-%m-%d+02:00"),
    "a day in EST": dates(DAYS.tz_localize("Etc/GMT+5"), "%Y-%m-%d EST"),
    "utc": dates(INSTANTS, "%Y-%m-%d %H:%M:%S utc"),
    "AUD$1,234.50": numbers(MONEY, "AUD${:,.2f}"),
    "1.234,- €": numbers(WHOLE, "{:,.0f}.- €", ".,"),
    **{each: dates(MONTHS, each) for each in ("%m/%y", "%b %y")},
    "14.9.19": (DAYS, [f"{d.day}.{d.month}.{d.year % 100}" for d in DAYS]),
    "9-14-19": (DAYS, [f"{d.month}-{d.day}-{d.year % 100}" for d in DAYS]),
    "2019.9.14": (DAYS, [f"{d.year}.{d.month}.{d.day}" for d in DAYS]),
    **{each: numbers(MONEY, each + "{:,.2f}") for each in ("R ", "RM", "THB ", "Fr. ")},
    "UTC": dates(INSTANTS, "%Y-%m-%d %H:%M:%S UTC"),
    "CET and CEST": dates(INSTANTS, "%Y-%m-%d %H:%M:%S %Z", "Europe/Oslo"),
    "EST and EDT": dates(INSTANTS, "%m/%d/%Y %I:%M %p %Z", "America/New_York"),
    "a zone's name": dates(INSTANTS, "%Y-%m-%d %H:%M Asia/Tokyo", "Asia/Tokyo"),
    "an e-mail's date": dates(INSTANTS, "%a, %d %b %Y %H:%M:%S %z", "Asia/Kolkata"),
    "GMT-0500": dates(INSTANTS, "%a %b %d %Y %H:%M:%S GMT%z (Peru Time)", "America/Lima"),
}
LIBRARIES = {
    "pandas": lambda values: pd.DataFrame({"c": values}),
    "polars": lambda values: pl.DataFrame({"c": values}),
    "arrow": lambda values: pa.table({"c": values}),
    "objects": lambda values: np.array(values, object)[:, None],
}
frame = LIBRARIES["pandas"]


def inferred(X):
    return SchemaBuilder(Table(X), [], slice(None))


def read(builder, X):
    reader = TableParser(builder.schema, Table(X), "the model")
    return reader.read().numbers, reader.notes


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("case", SPELLINGS)
def test_a_spelled_column_is_read_as_the_clean_one(case, library):
    clean, X = frame(SPELLINGS[case][0]), LIBRARIES[library](SPELLINGS[case][1])
    expected, builder = inferred(clean).parsed.numbers, inferred(X)
    assert_array_equal(builder.parsed.numbers, expected)
    assert builder.notes == []
    for later in (X, clean):
        assert_array_equal(read(builder, later)[0], expected)
        assert read(builder, later)[1] == []
    rows = [read(builder, X[i : i + 1])[0][0] for i in range(31)]
    assert_array_equal(rows, expected[:31])


@pytest.mark.parametrize("case", SPELLINGS)
def test_a_model_of_the_clean_column_reads_the_spelled_one(case):
    clean, spelled = SPELLINGS[case]
    builder = inferred(frame(clean))
    assert_array_equal(read(builder, frame(spelled))[0], builder.parsed.numbers)


@pytest.mark.parametrize("case", ["1.234,50", "1234,50", "a few like 1.030", "%d/%m/%Y"])
def test_a_model_of_the_spelled_column_reads_clean_text(case):
    clean, spelled = SPELLINGS[case]
    builder = inferred(frame(spelled))
    assert_array_equal(read(builder, frame(clean).astype(str))[0], builder.parsed.numbers)


@pytest.mark.parametrize("case", ["1.234,50 €", "%d/%m/%y", "CET and CEST"])
def test_the_notation_is_saved_with_the_model(case, tmp_path):
    clean, spelled = map(frame, SPELLINGS[case])
    TabularRegressor(**QUICK).fit(spelled, MONEY).save(tmp_path / "model")
    loaded = ann_accel.load(tmp_path / "model")
    expected = TabularRegressor(**QUICK).fit(clean, MONEY).predict(clean)
    assert_array_equal(loaded.predict(spelled), expected)
    rows = [loaded.predict(spelled[i : i + 1])[0] for i in range(20)]
    assert_allclose(rows, expected[:20], atol=1e-2)


@pytest.mark.parametrize("convert", [pd.DataFrame, pa.table, pl.from_pandas])
@pytest.mark.parametrize("unit", "DMQ")
def test_periods_are_their_first_moments(convert, unit):
    periods = DAYS.to_period(unit).where(np.arange(N) % 9 > 0)
    X, clean = convert(frame(periods)), inferred(frame(periods.to_timestamp()))
    assert_array_equal(inferred(X).parsed.numbers, clean.parsed.numbers)
    for rows in (slice(None), slice(1, 2)):
        assert_array_equal(read(clean, X[rows])[0], clean.parsed.numbers[rows])


STRAYS = {
    "6% unknown": ("1,234.50", ["unknown"], 16),
    "a third are placeholders": ("1234,50", ["TBD", "#DIV/0!", "--", "not available"], 3),
    "a word of the user's own": ("12.5%", ["withheld"], 4),
    "repeated headers": ("a few like 1,003", ["c"], 47),
    "notes": ("$-1,234.50", ["about 12", "see note", "1.2.3"], 80),
    "null dates": ("%d/%m/%Y", ["0000-00-00", "00/00/0000", "unknown"], 5),
    "impossible dates": ("%m/%d/%Y", ["02/30/2021", "2021-13-45", "31/31/2020"], 9),
    "impossible short dates": ("%d/%m/%y", ["31/02/21"], 50),
    "impossible named dates": ("%d %b %Y", ["31 Apr 2021", "c"], 20),
    "impossible clocks": ("UTC", ["2021-01-01 25:61:00 UTC"], 20),
}


@pytest.mark.parametrize("case", STRAYS)
def test_a_minority_of_strays_are_gaps(case):
    spelling, words, every = STRAYS[case]
    clean, spelled = SPELLINGS[spelling]
    is_stray = np.arange(N) % every == 1
    X = frame(np.where(is_stray, np.resize(words, N), spelled))
    expected = inferred(frame(clean).mask(is_stray[:, None])).parsed
    builder = inferred(X)
    assert_array_equal(builder.parsed.numbers, expected.numbers)
    assert builder.parsed.codes.size == 0
    (note,) = builder.notes
    assert "Column 'c'" in note
    assert f"count as missing, in {is_stray.sum()} of" in note
    assert_array_equal([read(builder, X[i : i + 1])[0][0] for i in range(N)], expected.numbers)
    values, notes = read(inferred(frame(clean)), X)
    assert_array_equal(values, expected.numbers)
    assert "count as missing" in notes[0]


def test_thousands_that_a_csv_parser_took_for_decimals_are_named():
    parsed = frame(SPELLINGS["a few like 1.030"][1]).astype(float)
    (note,) = inferred(parsed).notes
    assert note.startswith("Column 'c' has whole hundreds")
    assert inferred(frame(np.append(WHOLE / 7, 500).round(3))).notes == []


def test_one_leading_zero_is_a_slip():
    values = np.arange(N) % 90 + 10.0
    values[0] = 5
    builder = inferred(frame([f"{v:02.0f}" for v in values]))
    assert_array_equal(builder.parsed.numbers[:, 0], values)


def test_common_words_among_numbers_stay_apart():
    ages = np.arange(N) % 60 - 5
    X = frame(np.select([ages < 1, ages > 49], ["<1", "50+"], ages.astype(str)))
    y = ages.clip(0, 50)
    with pytest.warns(UserWarning, match="'c' holds numbers"):
        model = TabularRegressor(n_ensemble=1, random_state=0).fit(X, y)
    assert model.column_kinds_ == {"c": "number"}
    assert_allclose(model.predict(frame(["<1", "50+", "25"])), [0, 50, 25], atol=6)


CATEGORIES = {
    "postcodes": [f"{code:05}" for code in range(501, 90_000, 3000)],
    "postcodes, one with a zero": ["02134", *map(str, range(10_001, 90_000, 700))],
    "British postcodes": [f"N{i} {i % 9}AB" for i in range(30)],
    "ranges": [f"{i}-{i + 1}" for i in range(1, 30)],
    "seats": [f"{row}{seat}" for row in range(1, 11) for seat in "ABC"],
    "flats": [f"{i}A" for i in range(1, 30)],
    "cells": [f"A{i}" for i in range(1, 30)],
    "rooms": [f"RM{i}" for i in range(100, 130)],
    "symptoms": [f"R{i}.{i % 10}" for i in range(10, 40)],
    "days without a year": sorted(set(DAYS.strftime("%m/%d"))),
    "ranks": ["1st", "2nd", "3rd", "4th"],
    "months": ["Jan", "February", "May", "Dec"],
    "versions": [f"{a}.{b}.{c}" for a in (1, 2, 10) for b in (1, 2, 11) for c in (0, 3, 12)],
    "calendar versions": [f"202{a}.{b}.1" for a in range(4) for b in range(1, 6)],
    "seasons": [f"{year}-{year - 1999:02}" for year in range(2004, 2016)],
    "counts with an open end": ["0", "1", "2", "3+"],
    "ratios": ["4:3", "16:9", "16:10"],
    "choices": ["1", "2", "1,2", "1,2,3"],
    "diagnoses": [*map(str, range(400, 425)), *(f"V{i}" for i in range(50, 60))],
}


@pytest.mark.parametrize("case", CATEGORIES)
def test_real_categories_stay_categories(case):
    builder = inferred(frame(CATEGORIES[case] * 8))
    assert builder.schema.kinds() == {"c": "category"}
    assert (builder.schema.categories, builder.notes) == ([sorted(CATEGORIES[case])], [])


EARLY = DAYS[DAYS.day <= 12]


@pytest.mark.parametrize(
    ("clean", "spelled", "cause"),
    [
        (*dates(EARLY, "%m/%d/%Y"), "month-first or day-first. They are read as month-first"),
        (*dates(EARLY, "%d.%m.%Y"), "month-first or day-first. They are read as day-first"),
        (*numbers(LARGE % 80_000 + 10_000, "{:,.0f}"), "thousands or decimals"),
        (*numbers(LARGE % 800_000 + 100_000, "{:,.0f} €", ".,"), "thousands or decimals"),
        (*numbers(LARGE % 800_000 + 100_000, "${:,.0f}"), "thousands or decimals"),
        (*dates(INSTANTS, "%Y-%m-%d %H:%M IST"), "'IST', whose offset is not known"),
    ],
)
def test_a_doubtful_reading_is_named_and_kept(clean, spelled, cause):
    builder = inferred(frame(spelled))
    (note,) = builder.notes
    assert note.startswith("Column 'c'")
    assert cause in note
    assert_array_equal(builder.parsed.numbers, inferred(frame(clean)).parsed.numbers)
    assert_array_equal(read(builder, frame(spelled[:1]))[0], builder.parsed.numbers[:1])


@pytest.mark.parametrize(
    ("first", "later", "cause"),
    [
        ("%d/%m/%Y", SPELLINGS["%m/%d/%Y"][1], "is month-first, and they were day-first"),
        ("%Y/%m/%d", ["01/02/2021"], "may be month-first or day-first.*to_datetime"),
        ("$-1,234.50", ["€5"], r"not a number in \$"),
        ("12.5 kg", ["500 g"], "not a number in kg"),
        ("CET and CEST", TIMES, "they have none.*tz_localize"),
    ],
)
def test_a_later_column_in_another_notation_is_refused(first, later, cause):
    with pytest.raises(ValueError, match=f"Column 'c' held.*{cause}"):
        read(inferred(frame(SPELLINGS[first][1])), frame(later))


def test_utc_text_and_times_without_a_zone_agree_with_a_warning():
    for first, later in ((SPELLINGS["UTC"][1], TIMES), (TIMES, SPELLINGS["UTC"][1])):
        builder = inferred(frame(first))
        values, (note,) = read(builder, frame(later))
        assert_array_equal(values, builder.parsed.numbers)
        assert "taken as UTC" in note


def test_percentages_follow_the_scale_of_the_training_column():
    builder, spelled = inferred(frame(SHARES / 100)), SPELLINGS["12.5%"][1]
    assert_allclose(read(builder, frame(spelled))[0], builder.parsed.numbers)
    assert_allclose(read(builder, frame(["0.5%"]))[0], 0.005)
    assert "multiply it by 100" in read(inferred(frame(spelled)), frame(SHARES / 100))[1][0]


def test_the_training_range_settles_a_lone_separator():
    assert read(inferred(frame(WHOLE)), frame(["1,003"])) == ([[1003]], [])
    assert read(inferred(frame(SHARES)), frame(["1,003"])) == ([[1.003]], [])
    assert read(inferred(frame(SPELLINGS["12,5 %"][1])), frame(["12.125"])) == ([[12.125]], [])


@pytest.mark.parametrize(
    ("first", "cell", "value", "is_doubtful", "others"),
    [
        (SPELLINGS["1.234,50"][1], "1.250", 1250, False, ["3.5", "2.500", "3,5"]),
        (SPELLINGS["1,234.50"][1], "1,250", 1250, False, ["3.5", "3,5"]),
        (MONEY.astype(str), "1.250", 1.25, False, ["980", "3,5"]),
        (MONEY, "1.250", 1.25, True, ["980", "98", "3,5", "3.5"]),
        (np.append(WHOLE, 0), "1.250", 1250, True, ["980", "98", "3,5", "3.5"]),
        (LARGE, "950.250", 950_250, False, ["980", "3.5"]),
        (SHARES, "1,250", 1.25, False, ["980", "3.5"]),
        (SHARES, "3%", 3, False, ["9000%"]),
        (SHARES / 18, "3%", 3, True, ["40%", "90%"]),
        (SHARES / 100, "0.5%", 0.005, True, ["0.9%", "50%"]),
    ],
)
def test_a_later_cell_is_read_alike_in_any_company(first, cell, value, is_doubtful, others):
    builder = inferred(frame(first))
    values, notes = read(builder, frame([cell]))
    assert (values[0, 0], len(notes)) == (value, is_doubtful)
    for other in others:
        assert read(builder, frame([cell, other] * 10))[0][0, 0] == value


def test_a_later_column_that_shows_the_other_mark_is_named():
    (note,) = read(inferred(frame(SPELLINGS["1.234,50"][1])), frame(["1.250", "3.5"]))[1]
    assert "'1.250' may mark thousands or decimals. It is read as 1250" in note


def test_cells_of_several_types_make_one_column():
    cells = [1250.5, "1,300.25", 7, "n/a", "$12", datetime.date(2020, 1, 2), 8, 9.5, "10"]
    builder = inferred(np.array(cells, object)[:, None])
    expected = [1250.5, 1300.25, 7, np.nan, 12, np.nan, 8, 9.5, 10]
    assert_array_equal(builder.parsed.numbers[:, 0], expected)


def test_a_column_that_cannot_be_used_is_named():
    X = frame([f"{v} or so, {i}" for i, v in enumerate(MONEY)]).assign(x=MONEY)
    with pytest.warns(UserWarning, match="'c' is of little or no use.*fewer than 5 rows"):
        model = TabularRegressor(**QUICK).fit(X, MONEY)
    assert model.column_kinds_ == {"c": "ignored", "x": "number"}
    with warnings.catch_warnings(action="error"):
        assert_array_equal(model.predict(X), model.predict(X[["x"]]))


def test_spacing_and_the_encoding_of_accents_make_no_new_category():
    names = ["São Paulo", " São Paulo ", "Sa\u0303o\u00a0Paulo", "Lima"]
    builder = inferred(frame(names))
    assert builder.schema.categories == [["Lima", "São Paulo"]]
    reader = TableParser(builder.schema, Table(frame(names)), "the model")
    assert (reader.read().codes[:, 0].tolist(), reader.notes) == ([1, 1, 1, 0], [])
