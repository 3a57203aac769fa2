"""Normalises the names of categories, and matches later values to those of training."""

import hashlib
import math
import unicodedata
from bisect import bisect_left
from contextlib import suppress
from numbers import Number

import numpy as np

from ann_accel.data.tables import as_key, as_number, as_time
from ann_accel.forking import cached_property

MISSING, UNSEEN = -1, -2  # the codes of a missing value and of an unknown category
MAX_NAME_LENGTH = 100  # Longer text is stored as its hash.
KEY_ROUNDING = 1.5e-6  # A float's name has seven digits, and rounding can change the last.
WHOLE_FLOAT32 = 2**24  # Beyond this, float32 rounds whole numbers.


def name_of(value: object) -> str:
    """Return a value's category name, with its outer spaces and Unicode form normalised."""
    name = as_key(value)
    if not name.isascii():
        name = unicodedata.normalize("NFC", name).replace("\u00a0", " ")
    name = name.strip()
    if len(name) > MAX_NAME_LENGTH:
        return "sha256:" + hashlib.sha256(name.encode(errors="replace")).hexdigest()
    return name


def _as_float32(number: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(number))


class Vocabulary:
    """Maps the values of one categorical column to their integer codes.

    `is_normalized` says that `name_of` made the names, and `is_complete` that none was dropped.
    """

    def __init__(self, names: list[str], is_normalized: bool, is_complete: bool) -> None:
        self._names, self._is_normalized, self._is_complete = names, is_normalized, is_complete
        self.codes = {name: code for code, name in enumerate(names)} | {"": MISSING}

    def code(self, value: object) -> int:
        code = self.codes.get(as_key(value), UNSEEN)
        if code == UNSEEN and self._is_normalized:
            code = self.codes.get(name_of(value), UNSEEN)
        return self._converted(value) if code == UNSEEN else code

    @cached_property
    def _by_number(self) -> dict[float, list[int]]:
        codes: dict[float, list[int]] = {}
        for code, name in enumerate(self._names):
            if name[0] in "0123456789+-. TtFf":  # Other names are rarely numbers.
                with suppress(ValueError):
                    if not math.isnan(number := as_number(name)):
                        codes.setdefault(number, []).append(code)
        return dict(sorted(codes.items()))

    @cached_property
    def _numbers(self) -> list[float]:
        return list(self._by_number)

    def _converted(self, value: object) -> int:
        """Find the category that a value of another type stands for, as 501 does for "00501"."""
        if isinstance(value, str):
            with suppress(ValueError):
                if time := as_time(value):
                    return self.codes.get(as_key(time), UNSEEN)
            with suppress(ValueError):
                codes = self._by_number.get(as_number(value), [])
                return codes[0] if len(codes) == 1 else UNSEEN
            return UNSEEN
        if not isinstance(value, Number | np.bool_) or isinstance(value, np.timedelta64):
            return UNSEEN
        codes = self._by_number.get(self._nearest_known(as_number(value)), [])
        if not codes and self._is_normalized and abs(as_number(value)) >= WHOLE_FLOAT32:
            codes = self._float32_codes(value)
        if len(codes) > 1 or (not self._by_number and (self._is_complete or self._names)):
            how_many = "several" if codes else "none"
            raise ValueError(
                f"has {value!r}, which {how_many} of them could mean. Give the column as text, "
                "written as it was in training"
            )
        return codes[0] if codes else UNSEEN

    @cached_property
    def _by_float32(self) -> dict[float, list[int]]:
        codes: dict[float, list[int]] = {}
        for number, own in self._by_number.items():
            codes.setdefault(_as_float32(number), []).extend(own)
        return codes

    @cached_property
    def _were_float32(self) -> bool:
        return self._by_float32.keys() == self._by_number.keys()

    def _float32_codes(self, value: object) -> list[int]:
        """Return the code of a large number that float32 rounded, now or in training, if unique."""
        number = as_number(value)
        rounded = _as_float32(number)
        is_rounded = isinstance(value, float | np.floating) and rounded == number
        codes = self._by_float32.get(rounded, []) if is_rounded or self._were_float32 else []
        return codes if len(codes) == 1 else []

    def _nearest_known(self, number: float) -> float:
        """Return the known number that equals this one up to rounding, or else this number."""
        if not self._is_normalized or number.is_integer() or not self._numbers:
            return number
        place = bisect_left(self._numbers, number)
        nearest = min(self._numbers[max(place - 1, 0) : place + 1], key=lambda n: abs(n - number))
        return nearest if math.isclose(nearest, number, rel_tol=KEY_ROUNDING) else number
