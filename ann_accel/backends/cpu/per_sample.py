"""Native code for jobs that take one row at a time. It runs on the calling thread."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann_accel.backends.compiled import CACHED_PROGRAMS
from ann_accel.backends.cpu import elementary
from ann_accel.backends.cpu.build import build
from ann_accel.backends.cpu.emit import Function, Module
from ann_accel.backends.cpu.layout import LINE_BYTES
from ann_accel.backends.cpu.loops import SUM, across_lanes
from ann_accel.backends.cpu.target import MachineCode, Target, host
from ann_accel.backends.cpu.transfers import converted
from ann_accel.backends.cpu.values import BYTE, DOUBLE, INT, POINTER, Pointer, Type, Value, type_of
from ann_accel.backends.per_sample import Arguments, NativeRunner, Signature
from ann_accel.plan import per_sample
from ann_accel.plan.graph import Node, describe

ROWS_AHEAD = 8  # how far ahead to prefetch, since a row takes less time than a cache miss
PREFETCHED_BYTES = 1024


class _Machine:
    """Emits `run(arguments, scratch)`, which loops over rows and units. `scratch` holds a row."""

    def __init__(self, emit: Function, signature: Signature) -> None:
        self._emit, self._signature, self._lanes = emit, signature, signature.lanes
        self._vector = DOUBLE.times(signature.lanes)
        args, self._scratch = Pointer(emit.arguments[0], INT), Pointer(emit.arguments[1], DOUBLE)
        n_words = len(Arguments._fields) + 3 * len(signature.sources)
        words = [(args + i).load() for i in range(n_words)]
        self._args: Any = Arguments._make(words[: len(Arguments._fields)])
        self._parts = [words[i : i + 3] for i in range(len(Arguments._fields), len(words), 3)]

    def _array(self, address: Value, element: Type) -> Pointer:
        return Pointer(address.cast("inttoptr", POINTER), element)

    def emit(self, stores: Sequence[Node]) -> None:
        emit, args, shapes = self._emit, self._args, self._signature.shapes
        rows = self._array(args.rows, INT)
        with emit.loop(0, args.n_steps) as step:
            self._prefetch((rows + (step + ROWS_AHEAD).at_most(args.n_steps - 1)).load())
            self._row = (rows + step).load()
            self._scalars = self._array(args.scalars, DOUBLE) + step * shapes.scalars
            if self._signature.by_column:
                self._copy_row()
            with emit.loop(0, args.groups) as self._group:
                per_sample.emit_unit(stores, self)

    def _span(self, row: Value) -> list[Value]:
        indptr = self._array(self._parts[0][1], type_of(self._signature.sources[0].index_dtypes[0]))
        return [(indptr + row + end).load().convert("sext", INT) for end in (0, 1)]

    def _prefetch(self, row: Value) -> None:
        for i, source in enumerate(self._signature.sources):
            address, row_stride, indices = self._parts[i]
            if source.index_dtypes:
                first, last = self._span(row)
                arrays = [
                    (address, source.dtype.itemsize),
                    (indices, source.index_dtypes[1].itemsize),
                ]
                spans = [(a + first * size, (last - first) * size) for a, size in arrays]
            else:
                columns = self._emit.value(0 if i else self._args.columns)
                spans = [(address + row * row_stride, columns * source.dtype.itemsize)]
            for start, size in spans:
                end = size.at_most(PREFETCHED_BYTES) + LINE_BYTES
                with self._emit.loop(0, end, LINE_BYTES) as offset:
                    (self._array(start, BYTE) + offset).prefetch()

    def _number(self, index: int, column: Any, lanes: int | None = None) -> Value:
        """Read from the current row of a dense data array."""
        dtype = self._signature.sources[index].dtype
        address, row, stride = self._parts[index]
        place = self._array(address + self._row * row + stride * column, type_of(dtype))
        return converted(place.load(lanes), dtype, DOUBLE)

    def _copy_row(self) -> None:
        """Convert the row to float64 once for all units. The scratch row is padded with zeros."""
        columns = self._args.columns
        whole = 0
        if self._signature.sources[0].adjacent:
            whole = columns - columns % self._lanes
            with self._emit.loop(0, whole, self._lanes) as column:
                (self._scratch + column).store(self._number(0, column, self._lanes))
        with self._emit.loop(whole, columns) as column:
            (self._scratch + column).store(self._number(0, column))

    @contextmanager
    def entries(self) -> Iterator[tuple[Value, Value]]:
        """Yield each entry's column and value."""
        if self._signature.by_column:
            with self._emit.loop(0, self._args.columns, self._lanes) as column:
                yield column, (self._scratch + column).load(self._lanes)
            return
        data, _, indices = self._parts[0]
        source = self._signature.sources[0]
        with self._emit.loop(*self._span(self._row)) as entry:
            column = (self._array(indices, type_of(source.index_dtypes[1])) + entry).load()
            number = (self._array(data, type_of(source.dtype)) + entry).load()
            value = converted(number, source.dtype, DOUBLE).splat(self._lanes)
            yield column.convert("sext", INT) * self._args.column_stride, value

    def _state(self, index: int, entry: Any) -> Pointer:
        args, shapes = self._args, self._signature.shapes
        if index < shapes.wide:
            offset = args.array_stride * index + args.group_stride * self._group
            return self._array(args.wide, DOUBLE) + offset + entry[0]
        vector = self._group * shapes.narrow + (index - shapes.wide)
        return self._array(args.narrow, DOUBLE) + vector * self._lanes

    def load(self, node: Node, entry: Any) -> Value:
        if node.op == "state":
            return self._state(node.detail, entry).load(self._lanes)
        if node.op == "data":
            return self._number(node.detail, 0).splat(self._lanes) if node.detail else entry[1]
        if node.op == "scalar":
            return (self._scalars + node.detail).load().splat(self._lanes)
        return self._emit.value(node.detail, self._vector)

    def apply(self, node: Node, args: Sequence[Value]) -> Value:
        return elementary.OPERATIONS[node.op](*args)

    def store(self, node: Node, entry: Any, value: Value) -> None:
        self._state(node.detail, entry).store(value)

    def new_sum(self) -> Pointer:
        return self._emit.variable(self._emit.value(0.0, self._vector))

    def add(self, total: Pointer, term: Value) -> None:
        total.store(total.load() + term)

    def finish(self, total: Pointer) -> Value:
        return across_lanes(total.load(), SUM, self._lanes if self._signature.by_column else 1)


@lru_cache(CACHED_PROGRAMS)
def _compiled(signature: Signature, target: Target) -> MachineCode:
    stores = per_sample.trace(signature.function, signature.shapes)

    def write(module: Module) -> None:
        with Function(module, "run", [POINTER, POINTER]) as emit:
            emit.flags = ""  # A fused multiply-add rounds differently, which could break a tie.
            _Machine(emit, signature).emit(stores)

    return build(target, ("per sample", signature[1:], describe(stores)), write)


class Runner(NativeRunner):
    def _vectors(self, units: int, sparse: bool) -> tuple[int, bool]:
        lanes = host().vector_bytes // 8
        return (min(lanes, 1 << (units - 1).bit_length()), False) if sparse else (lanes, True)

    def _address(self, array: Any) -> int:
        return array.ctypes.data

    def _call(self, signature: Signature, arguments: NDArray[np.int64]) -> None:
        code = _compiled(signature, host())
        scratch = np.zeros(self._wide.shape[2] if signature.by_column else 0)
        code.function("run", 2)(arguments.ctypes.data, scratch.ctypes.data)
