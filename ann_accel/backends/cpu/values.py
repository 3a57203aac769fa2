"""LLVM's types, values and addresses, with operators that emit their instructions.

The IR is written as text. llvmlite's own builder takes as long as LLVM then needs to compile it.
"""

import ctypes
import operator
import struct
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, Union

import numpy as np

if TYPE_CHECKING:
    from ann_accel.backends.cpu.emit import Function

Operand: TypeAlias = Union["Value", float]
Index: TypeAlias = Union["Value", int]


class Type(NamedTuple):
    name: str
    lanes: int = 0  # of a vector

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.name}>" if self.lanes else self.name

    def times(self, lanes: int) -> "Type":
        return Type(self.name, lanes)

    def literal(self, number: float | Sequence[float]) -> str:
        element = self.times(0)
        if isinstance(number, Sequence):
            return f"<{', '.join(f'{self.name} {element.literal(each)}' for each in number)}>"
        if self.lanes:
            return f"splat ({self.name} {element.literal(number)})"
        if self.name not in _FLOATS:
            return str(int(number))
        exact = ctypes.c_float(number).value if self == FLOAT else number
        return f"0x{struct.pack('>d', exact).hex()}"


FLAG, BYTE, INT32, INT = Type("i1"), Type("i8"), Type("i32"), Type("i64")
FLOAT, DOUBLE, POINTER, VOID = Type("float"), Type("double"), Type("ptr"), Type("void")
_FLOATS = {"float": "f32", "double": "f64"}  # with their names in intrinsics


def type_of(dtype: np.dtype[Any]) -> Type:
    if dtype.kind == "f":
        return {4: FLOAT, 8: DOUBLE}[dtype.itemsize]
    return Type(f"i{8 * dtype.itemsize}")


def _arithmetic(on_ints: str, on_floats: str = "", reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Value", other: Operand) -> "Value":
        a, b = (self.like(other), self) if reflected else (self, self.like(other))
        if self.is_float:
            return self.emit.instruction(self.type, f"{on_floats} {self.emit.flags} {a}, {b.text}")
        if (on_ints, b.number) in (("add", 0), ("sub", 0), ("mul", 1)):
            return a
        if self.type == INT and on_ints in _FOLDED and None not in (a.number, b.number):
            return self.like(_FOLDED[on_ints](a.number, b.number))
        return self.emit.instruction(self.type, f"{on_ints} {a}, {b.text}")

    return method


# Arithmetic on constant indices is done here, to save LLVM's time. No dividend is negative.
_FOLDED = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "udiv": operator.floordiv,
    "urem": operator.mod,
}


def _comparison(on_ints: str, on_floats: str) -> Callable[..., Any]:
    def method(self: "Value", other: Operand) -> "Value":
        test = f"fcmp {on_floats}" if self.is_float else f"icmp {on_ints}"
        return self.emit.instruction(self.shaped(FLAG), f"{test} {self}, {self.like(other).text}")

    return method


class Value:
    """A run-time number or vector. Python numbers that meet it become constants of its type."""

    def __init__(self, emit: "Function", type_: Type, text: str, number: Any = None) -> None:
        self.emit, self.type, self.text = emit, type_, text
        self.number = number  # if it is a constant
        self.is_float = type_.name in _FLOATS

    def __str__(self) -> str:
        return f"{self.type} {self.text}"

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", reflected=True)
    __truediv__ = _arithmetic("", "fdiv")
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("ashr")
    __and__, __or__, __xor__ = _arithmetic("and"), _arithmetic("or"), _arithmetic("xor")
    shift_unsigned = _arithmetic("lshr")
    __lt__, __le__ = _comparison("slt", "olt"), _comparison("sle", "ole")
    __gt__, __ge__ = _comparison("sgt", "ogt"), _comparison("sge", "oge")
    equal, not_equal = _comparison("eq", "oeq"), _comparison("ne", "une")
    reaches_unsigned = _comparison("uge", "")

    @property
    def element(self) -> Type:
        return self.type.times(0)

    def like(self, other: Operand) -> "Value":
        return self.emit.value(other, self.type)

    def shaped(self, element: Type) -> Type:
        """Return the type that has this value's lanes and the given element."""
        return element.times(self.type.lanes)

    def cast(self, instruction: str, type_: Type) -> "Value":
        if type_ == self.type:
            return self
        return self.emit.instruction(type_, f"{instruction} {self} to {type_}")

    def convert(self, instruction: str, element: Type) -> "Value":
        return self.cast(instruction, self.shaped(element))

    def where(self, mask: "Value", otherwise: Operand) -> "Value":
        return self.emit.instruction(self.type, f"select {mask}, {self}, {self.like(otherwise)}")

    def at_least(self, bound: Operand) -> "Value":
        """Return the larger value, or NaN if this one is NaN."""
        bound = self.like(bound)
        if self.type == INT and self.number is not None and bound.number is not None:
            return self.like(max(self.number, bound.number))
        return bound.where(self < bound, self)

    def at_most(self, bound: Operand) -> "Value":
        bound = self.like(bound)
        if self.type == INT and self.number is not None and bound.number is not None:
            return self.like(min(self.number, bound.number))
        return bound.where(self > bound, self)

    def intrinsic(self, name: str, *others: Operand) -> "Value":
        lanes = f"v{self.type.lanes}" if self.type.lanes else ""
        args = [self, *map(self.like, others)]
        return self.emit.call(f"llvm.{name}.{lanes}{_FLOATS[self.type.name]}", args, self.type)

    def multiply_add(self, factor: Operand, term: Operand) -> "Value":
        return self.intrinsic("fmuladd", factor, term)

    def shuffle(self, lanes: Sequence[int], other: Operand = 0) -> "Value":
        """Pick lanes from this vector followed by the other."""
        picks = self.emit.value(lanes, INT32.times(len(lanes)))
        text = f"shufflevector {self}, {self.like(other)}, {picks}"
        return self.emit.instruction(self.type.times(len(lanes)), text)

    def splat(self, lanes: int) -> "Value":
        vector, picks = self.type.times(lanes), INT32.times(lanes)
        first = self.emit.instruction(vector, f"insertelement {vector} poison, {self}, i32 0")
        text = f"shufflevector {first}, {vector} poison, {picks} zeroinitializer"
        return self.emit.instruction(vector, text)


class Pointer:
    """An address in an array. Offsets count elements, and no alignment is assumed."""

    def __init__(self, address: Value, element: Type) -> None:
        self.address, self.element, self._emit = address, element, address.emit

    def __add__(self, offset: Index) -> "Pointer":
        offset = self._emit.value(offset)
        if offset.number == 0:
            return self
        text = f"getelementptr {self.element}, {self.address}, {offset}"
        return Pointer(self._emit.instruction(POINTER, text), self.element)

    def to(self, element: Type) -> "Pointer":
        return Pointer(self.address, element)

    def load(self, lanes: int | None = None) -> Value:
        loaded = self.element.times(lanes) if lanes else self.element
        return self._emit.instruction(loaded, f"load {loaded}, {self.address}, align 1")

    def store(self, value: Operand) -> None:
        value = self._emit.value(value, self.element)
        self._emit.instruction(VOID, f"store {value}, {self.address}, align 1")

    def prefetch(self, write: bool = False, cache_level: int = 1) -> None:
        flags = [self._emit.value(flag, INT32) for flag in (int(write), 4 - cache_level, 1)]
        self._emit.call("llvm.prefetch.p0", [self.address, *flags])

    def observe(self) -> Value:
        """Load a word that other threads write."""
        return self._emit.instruction(INT, f"load atomic i64, {self.address} seq_cst, align 8")

    def atomic(self, operation: str, number: int) -> Value:
        """Change such a word, and return what it held."""
        text = f"atomicrmw {operation} {self.address}, i64 {number} seq_cst"
        return self._emit.instruction(INT, text)
