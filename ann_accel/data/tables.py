"""Reads the columns of a raw table, and converts values to numbers, times or category keys."""

import datetime
import json
import re
from collections import Counter
from importlib import import_module
from importlib.util import find_spec
from itertools import compress
from numbers import Number
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from sklearn.utils import check_array

from ann_accel.data.arrow_index import is_generated_index_name, pandas_index_columns
from ann_accel.data.frames import as_table
from ann_accel.data.matrices import column_names, is_missing
from ann_accel.data.resident import host_array
from ann_accel.data.statistics import Floats
from ann_accel.data.zarr_chunks import warn_of_absent_chunks

Name = str | int  # of a column

FEW_ROWS = 16  # A table with at most this many rows is faster to read as Python objects.
# In a column of numbers or times, these texts stand for a missing value.
_BLANKS = frozenset({"", "?", "na", "n/a", "#n/a", "nan", "nat", "none", "null", "-"})
_LOADERS = ("collect", "to_table", "read_all")  # of lazy frames, datasets and streams
_TRUTHS = {"true": 1.0, "false": 0.0}
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d($|[T ]\d)")
_DURATIONS = (datetime.timedelta, np.timedelta64)
_SECOND = np.timedelta64(1, "s")
_EPOCH = datetime.datetime(1970, 1, 1)


def as_name(name: object) -> Name:
    """Return a column name as an int or a str, which a model file can store."""
    return int(name) if isinstance(name, int | np.integer) else str(name)


class Table:
    """A pandas, polars or Arrow table, or a 2-D array, whose columns then have no names."""

    def __init__(self, X: Any, name: str = "X") -> None:
        self.names: list[Name] | None = None
        self.cells: NDArray[Any] | None = None  # the whole table, if it is one array
        given = X
        is_pandas = hasattr(X, "iloc") and X.ndim == 2
        self._X = X = X if is_pandas else host_array(X, object)
        if scipy.sparse.issparse(X):
            raise TypeError(f"{name} is sparse, and a table has to be dense. Use an MLP for it.")
        if not is_pandas:
            _refuse_other_forms(given, name)
        if is_pandas or (hasattr(type(X), "schema") and hasattr(type(X), "columns")):
            self.names = [as_name(each) for each in column_names(X)]
            if len(set(self.names)) < len(self.names):
                twice = Counter(self.names).most_common(1)[0][0]
                raise ValueError(
                    f"{name} has several columns named {twice!r}. Rename or drop all but one."
                )
            frame: Any = None if is_pandas else nw.from_native(as_table(X), eager_only=True)
            self._frame = frame
            self.shape = X.shape
            if not all(self.shape):
                raise ValueError(f"{name} is empty: it has shape {self.shape}.")
            if self.shape[0] <= FEW_ROWS:
                self.cells = X.to_numpy(object) if is_pandas else _objects(frame.rows())
        else:
            warn_of_absent_chunks(given, name)
            if np.ma.is_masked(X):
                X = np.array(X.tolist(), object)
            self.cells = check_array(X, dtype=None, ensure_all_finite=False, input_name=name)
            self.shape = self.cells.shape

    def index_names(self) -> list[Any]:
        """Return the columns that hold the stored index of a pandas frame."""
        if type(self._X).__module__.startswith("pyarrow"):
            return pandas_index_columns(self._X.schema)
        return [name for name in self.names or () if is_generated_index_name(name)]

    def without(self, names: list[Name]) -> "Table":
        if not names or self.names is None:
            return self
        kept = [i for i, name in enumerate(self.names) if name not in names]
        if not kept:
            raise ValueError(f"X has no column to use as a feature, only {self.names}.")
        if self._frame is None:
            return Table(self._X.iloc[:, kept])
        return Table(self._frame[:, kept].to_native())

    def name_like(self, wanted: Name) -> Name | None:
        """Return the column name that matches, ignoring case and spacing, or None unless unique."""
        names = self.names or []
        if wanted in names:
            return wanted
        similar = [name for name in names if _normalized(name) == _normalized(wanted)]
        return similar[0] if len(similar) == 1 else None

    def native(self, name: Name) -> "nw.Series[Any]":
        """Return a column as a narwhals series."""
        return self._series((self.names or []).index(name))

    def periods(self, index: int) -> "Column | None":
        """Return a column as pandas periods if Arrow stores it as their ordinals, or else None."""
        if self.names is None or self._frame is None:
            return None
        frequency = _period_frequency(self._X, self.names[index])
        if frequency is None or not find_spec("pandas"):
            return None
        ordinals, codes = self.column(index).factorize()
        periods = import_module("pandas").PeriodIndex.from_ordinals(ordinals, freq=frequency)
        return Column(np.array([*periods, None], object)[codes])

    def is_categorical(self, index: int) -> bool:
        """Return whether the column has a categorical dtype."""
        return self.names is not None and self._series(index).dtype in (nw.Categorical, nw.Enum)

    def _series(self, index: int) -> Any:
        if self._frame is None:
            return nw.from_native(self._X.iloc[:, index], series_only=True)
        return self._frame[:, index]

    def column(self, index: int) -> "Column":
        if self.cells is not None:
            return Column(self.cells[:, index])
        series = self._series(index)
        kind = series.dtype
        if kind == nw.Datetime and kind.time_zone:
            in_utc = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
            return Column(in_utc.to_numpy(), has_zone=True)
        if _fits_numpy(series, kind):
            return Column(series.to_numpy())
        return Column(np.fromiter(series.to_list(), object, len(series)))


def _refuse_other_forms(X: object, name: str) -> None:
    """Raise a helpful error for dicts, lazy frames and other inputs that need converting."""
    if isinstance(X, dict):
        form, remedy = "a dict", f"pandas.DataFrame({name})"
    elif isinstance(X, list | tuple) and X and isinstance(X[0], dict):
        form, remedy = "a list of dicts", f"pandas.DataFrame({name})"
    elif method := next((each for each in _LOADERS if hasattr(type(X), each)), None):
        form, remedy = f"a {type(X).__name__}", f"{name}.{method}()"
    else:
        return
    raise TypeError(f"{name} is {form}. Make it a data frame first, with {remedy}.")


def _normalized(name: Name) -> str:
    return "_".join(str(name).casefold().split())


def _period_frequency(X: Any, name: Name) -> str | None:
    """Return the frequency of a column of pandas periods in Arrow or polars, or else None."""
    if hasattr(X, "get_column"):
        kind = X.get_column(name).dtype
        is_period = hasattr(kind, "ext_name") and kind.ext_name() == "pandas.period"
        return json.loads(kind.ext_metadata())["freq"] if is_period else None
    if not hasattr(X.schema, "field"):
        return None
    field = X.schema.field(name)
    metadata = field.metadata or {}
    if metadata.get(b"ARROW:extension:name") == b"pandas.period":
        return json.loads(metadata[b"ARROW:extension:metadata"])["freq"]
    return getattr(field.type, "freq", None)


def _fits_numpy(series: "nw.Series[Any]", kind: nw.dtypes.DType) -> bool:
    """Return whether a NumPy array of numbers or times can hold the column exactly."""
    if kind in (nw.Int128, nw.UInt128):
        return False
    if kind in (nw.Int64, nw.UInt64, nw.Boolean):
        return not series.null_count()
    return kind.is_float() or kind.is_temporal() or kind.is_integer()


def _objects(rows: list[tuple[Any, ...]]) -> NDArray[Any]:
    cells = (cell for row in rows for cell in row)
    return np.fromiter(cells, object).reshape(len(rows), -1)


class Factorized(NamedTuple):
    items: list[Any]  # the column's unique values
    codes: NDArray[np.int64]  # each row's index in `items`, or -1 if it is missing

    def counts(self) -> NDArray[np.int64]:
        return np.bincount(self.codes + 1, minlength=len(self.items) + 1)[1:]

    def by_row(self, values: Floats) -> Floats:
        """Return each row's value, given one for each unique item. Missing rows get NaN."""
        return np.concatenate([values, (np.nan,)])[self.codes]


class Column(NamedTuple):
    values: NDArray[Any]
    has_zone: bool = False  # whether an array of times has been converted to UTC

    def factorize(self) -> Factorized:
        if self.values.dtype != object:
            values, codes = np.unique(self.values, return_inverse=True)
            items = list(values) if values.dtype.kind in "mM" else values.tolist()
            missing = values != values
        else:
            seen: dict[Any, int] = {}
            try:
                codes = np.array([seen.setdefault(v, len(seen)) for v in self.values.tolist()])
            except TypeError as error:
                raise TypeError(
                    f"an argument must be a string or a number, or a date ({error}). Drop the "
                    "column, or spread its lists or dicts over several columns"
                ) from None
            items = list(seen)
            missing = is_missing(np.fromiter(items, object, len(items)))
        present = list(compress(items, (~missing).tolist()))
        return Factorized(present, np.where(missing, -1, (~missing).cumsum() - 1)[codes])

    def numbers(self) -> Floats:
        """Return an array of numbers as floats, or one of durations as seconds."""
        is_duration = self.values.dtype.kind == "m"
        return self.values / _SECOND if is_duration else self.values.astype(np.float64)

    def holds_durations(self) -> bool:
        if self.values.dtype != object:
            return self.values.dtype.kind == "m"
        return any(issubclass(kind, _DURATIONS) for kind in set(map(type, self.values)))

    def seconds(self) -> Floats:
        """Return an array of times as seconds since 1970."""
        return (self.values.astype("M8[us]") - np.datetime64(0, "us")) / _SECOND


def as_seconds(time: datetime.datetime) -> float:
    epoch = _EPOCH if time.tzinfo is None else _EPOCH.replace(tzinfo=datetime.UTC)
    return (time - epoch).total_seconds()


def is_blank(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower() in _BLANKS


def as_number(value: object) -> float:
    """Convert a cell to a float, which is NaN for a blank. Anything else raises ValueError."""
    if isinstance(value, str):
        text = value.strip().lower()
        if text in _BLANKS:
            return np.nan
        if text in _TRUTHS:
            return _TRUTHS[text]
        try:
            if "_" not in text:  # Python would read "1_0" as ten.
                return float(text)
        except ValueError:
            pass
    elif isinstance(value, _DURATIONS):
        duration = getattr(value, "asm8", np.timedelta64(value))  # pandas has nanoseconds.
        return float(duration / _SECOND)
    elif isinstance(value, datetime.time):
        return value.hour * 3600.0 + value.minute * 60 + value.second
    elif isinstance(value, int):
        return float(max(min(value, 1e308), -1e308))
    elif isinstance(value, Number | np.bool_) and not isinstance(value, complex):
        return float(value)  # type: ignore[arg-type]
    raise ValueError(f"{value!r} is not a number")


def as_time(value: Any) -> datetime.datetime | None:
    """Convert a cell to a datetime, or to None for a blank. Anything else raises ValueError."""
    if isinstance(value, np.datetime64):
        value = value.astype("M8[us]").item()
    if is_blank(value):
        return None
    if isinstance(value, str) and _ISO_DATE.match(value.strip()):
        value = datetime.datetime.fromisoformat(value.strip())
    if isinstance(value, datetime.datetime):
        return value
    if isinstance(value, datetime.date):
        return datetime.datetime(value.year, value.month, value.day)
    if type(value).__name__ == "Period":
        return value.start_time
    raise ValueError(f"{value!r} is not a date in year-month-day form")


def as_key(value: object) -> str:
    """Return a category's name, which is the same for 7, 7.0 and "7", and in any unit of time."""
    if isinstance(value, _DURATIONS):
        return f"{as_number(value)} s"
    if isinstance(value, datetime.date | np.datetime64) and (time := as_time(value)):
        return (time.astimezone(datetime.UTC) if time.tzinfo else time).isoformat(" ")
    if isinstance(value, float | np.floating):  # Seven digits are what float32 has.
        return str(int(value)) if value.is_integer() else f"{value:.7g}"
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
