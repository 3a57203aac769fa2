"""A small language over llvmlite's builder, so that generators read like the loops they emit."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias, Union

import numpy as np
from llvmlite import ir

INT, INT32, BYTE = ir.IntType(64), ir.IntType(32), ir.IntType(8)
DOUBLE, POINTER, VOID = ir.DoubleType(), ir.PointerType(), ir.VoidType()

Operand: TypeAlias = Union["Value", float]
Index: TypeAlias = Union["Value", int]


def type_of(dtype: np.dtype[Any]) -> ir.Type:
    if dtype.kind == "f":
        return {4: ir.FloatType(), 8: DOUBLE}[dtype.itemsize]
    return ir.IntType(8 * dtype.itemsize)


def _arithmetic(on_ints: str, on_floats: str = "", reflected: bool = False) -> Callable[..., Any]:
    def method(self: "Value", other: Operand) -> "Value":
        a, b = self.ir, self.like(other).ir
        a, b = (b, a) if reflected else (a, b)
        if self.is_float:
            return self.wrap(getattr(self.emit.builder, on_floats)(a, b, flags=self.emit.flags))
        return self.wrap(getattr(self.emit.builder, on_ints)(a, b))

    return method


def _comparison(symbol: str) -> Callable[..., Any]:
    def method(self: "Value", other: Operand) -> "Value":
        builder = self.emit.builder
        on_floats = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        compare = on_floats if self.is_float else builder.icmp_signed
        return self.wrap(compare(symbol, self.ir, self.like(other).ir))

    return method


class _Splat(ir.Constant):
    """A constant vector of equal lanes. llvmlite would write each one out, which is slow."""

    def __init__(self, type_: ir.VectorType, number: float) -> None:
        self.type, self.constant = type_, ir.Constant(type_.element, number)

    def _get_reference(self) -> str:
        return f"splat ({self.constant})"


class Value:
    """A run-time number or vector. Python numbers that meet it become constants of its type."""

    def __init__(self, emit: "Function", value: ir.Value) -> None:
        self.emit, self.ir, self.type = emit, value, value.type
        self.element = getattr(self.type, "element", self.type)
        self.is_float = isinstance(self.element, ir.FloatType | ir.DoubleType)

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", reflected=True)
    __truediv__ = _arithmetic("", "fdiv")
    __floordiv__, __mod__ = _arithmetic("udiv"), _arithmetic("urem")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("ashr")
    __and__, __or__, __xor__ = _arithmetic("and_"), _arithmetic("or_"), _arithmetic("xor")
    shift_unsigned = _arithmetic("lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equal, not_equal = map(_comparison, ("==", "!="))

    def wrap(self, value: ir.Value) -> "Value":
        return Value(self.emit, value)

    def like(self, other: Operand) -> "Value":
        return self.emit.value(other, self.type)

    def shaped(self, element: ir.Type) -> ir.Type:
        """Return the type that has this value's lanes and the given element."""
        return element if self.type is self.element else ir.VectorType(element, self.type.count)

    def convert(self, instruction: str, element: ir.Type) -> "Value":
        return self.wrap(getattr(self.emit.builder, instruction)(self.ir, self.shaped(element)))

    def where(self, mask: "Value", otherwise: Operand) -> "Value":
        return self.wrap(self.emit.builder.select(mask.ir, self.ir, self.like(otherwise).ir))

    def at_least(self, bound: Operand) -> "Value":
        """Return the larger value, or NaN if this one is NaN."""
        return self.like(bound).where(self < bound, self)

    def at_most(self, bound: Operand) -> "Value":
        return self.like(bound).where(self > bound, self)

    def intrinsic(self, name: str, *others: Operand) -> "Value":
        lanes = "" if self.type is self.element else f"v{self.type.count}"
        args = [self, *map(self.like, others)]
        return self.emit.call(f"llvm.{name}.{lanes}{self.element.intrinsic_name}", args, self.type)

    def multiply_add(self, factor: Operand, term: Operand) -> "Value":
        return self.intrinsic("fmuladd", factor, term)

    def shuffle(self, lanes: Sequence[int], other: Operand = 0) -> "Value":
        """Pick lanes from this vector followed by the other."""
        picks = ir.Constant(ir.VectorType(INT32, len(lanes)), list(lanes))
        return self.wrap(self.emit.builder.shuffle_vector(self.ir, self.like(other).ir, picks))

    def splat(self, lanes: int) -> "Value":
        empty = ir.Constant(ir.VectorType(self.type, lanes), None)
        first = self.emit.builder.insert_element(empty, self.ir, INT32(0))
        zeros = ir.Constant(ir.VectorType(INT32, lanes), None)
        return self.wrap(self.emit.builder.shuffle_vector(first, empty, zeros))


class Pointer:
    """An address in an array. Offsets count elements, and no alignment is assumed."""

    def __init__(self, address: Value, element: ir.Type) -> None:
        self.address, self.element, self._builder = address, element, address.emit.builder

    def __add__(self, offset: Index) -> "Pointer":
        if isinstance(offset, int) and not offset:
            return self
        index = self.address.emit.value(offset).ir
        moved = self._builder.gep(self.address.ir, [index], source_etype=self.element)
        return Pointer(self.address.wrap(moved), self.element)

    def to(self, element: ir.Type) -> "Pointer":
        return Pointer(self.address, element)

    def load(self, lanes: int | None = None) -> Value:
        loaded = ir.VectorType(self.element, lanes) if lanes else self.element
        return self.address.wrap(self._builder.load(self.address.ir, typ=loaded, align=1))

    def store(self, value: Operand) -> None:
        self._builder.store(self.address.emit.value(value, self.element).ir, self.address.ir, 1)

    def prefetch(self, write: bool = False) -> None:
        flags = [self.address.emit.value(flag, INT32) for flag in (int(write), 3, 1)]
        self.address.emit.call("llvm.prefetch.p0", [self.address, *flags])


class Function:
    """A function that is being emitted. It returns nothing."""

    def __init__(self, module: ir.Module, name: str, parameters: Sequence[ir.Type]) -> None:
        self.module, self.flags = module, ["contract"]  # of floating-point operations
        self._function = ir.Function(module, ir.FunctionType(VOID, parameters), name)
        self._entry = ir.IRBuilder(self._function.append_basic_block())
        self.builder = ir.IRBuilder(self._function.append_basic_block())
        self._entry.position_before(self._entry.branch(self.builder.block))
        self.arguments = [Value(self, argument) for argument in self._function.args]

    def __enter__(self) -> "Function":
        return self

    def __exit__(self, *exception: object) -> None:
        self.builder.ret_void()

    def value(self, value: Operand | Sequence[float], type_: ir.Type = INT) -> Value:
        if isinstance(value, Value):
            return value
        if isinstance(type_, ir.VectorType) and not isinstance(value, Sequence):
            return Value(self, _Splat(type_, value))
        return Value(self, ir.Constant(type_, value))

    def variable(self, initial: Value) -> Pointer:
        slot = self._entry.alloca(initial.type)
        slot.type = POINTER
        variable = Pointer(Value(self, slot), initial.type)
        variable.store(initial)
        return variable

    def call(self, callee: str | Index, args: Sequence[Any], returns: ir.Type = VOID) -> Value:
        """Call a function of this module or an intrinsic by name, or any function by address."""
        values = [self.value(getattr(arg, "address", arg)).ir for arg in args]
        signature = ir.FunctionType(returns, [value.type for value in values])
        if isinstance(callee, str):
            function = self.module.globals.get(callee) or ir.Function(
                self.module, signature, callee
            )
        else:
            function = self.builder.inttoptr(self.value(callee).ir, signature.as_pointer())
        return Value(self, self.builder.call(function, values))

    def when(self, condition: Value) -> AbstractContextManager[None]:
        return self.builder.if_then(condition.ir)

    def return_if(self, condition: Value) -> None:
        with self.when(condition):
            self.builder.ret_void()

    @contextmanager
    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """Emit `while condition()`."""
        test, body, after = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().ir, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(after)

    @contextmanager
    def loop(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Any]:
        """Emit `for index in range(start, stop, step)`. A single pass needs no loop."""
        if isinstance(start, int) and isinstance(stop, int) and stop == start + 1:
            yield start
            return
        builder, first = self.builder, self.value(start)
        before, body, after = builder.block, *(builder.append_basic_block() for _ in range(2))
        builder.cbranch((first < stop).ir, body, after)
        builder.position_at_end(body)
        index = Value(self, builder.phi(INT))
        yield index
        following = index + step
        index.ir.add_incoming(first.ir, before)
        index.ir.add_incoming(following.ir, builder.block)
        builder.cbranch((following < stop).ir, body, after)
        builder.position_at_end(after)
