"""CUDA code for jobs that take one row at a time: a thread for each unit, through all the rows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ann_accel.backends.compiled import CACHED_PROGRAMS, ceil_divide
from ann_accel.backends.cuda import checks, device
from ann_accel.backends.cuda.blocks import Writer
from ann_accel.backends.cuda.loops import OPERATIONS, c_kind, literal
from ann_accel.backends.cuda.sources import Csr, c_type
from ann_accel.backends.eager import NUMPY, ArrayLibrary
from ann_accel.backends.per_sample import (
    Arguments,
    EagerRunner,
    NativeRunner,
    PerSampleJob,
    Signature,
)
from ann_accel.plan import per_sample
from ann_accel.plan.graph import Node

THREADS = 32
TRIAL_UNITS, TRIAL_COLUMNS = THREADS + 2, 11
UNFUSED = "--fmad=false"  # Fused multiply-adds round differently from NumPy, which can flip a tie.


class _Emitter:
    def __init__(self, emit: Writer, signature: Signature) -> None:
        self._emit, self._signature = emit, signature

    def emit(self, stores: Sequence[Node]) -> None:
        emit = self._emit
        emit.line("const long long* const table = (const long long*)table_address;")
        for i, name in enumerate(Arguments._fields):
            emit.line(f"const long long {name} = table[{i}];")
        emit.line(f"const long long group = (long long)blockIdx.x * {THREADS} + threadIdx.x;")
        with emit.when("group < groups"), emit.loop(0, "n_steps") as self._step:
            self._row = emit.let("long long", f"((const long long*)rows)[{self._step}]")
            per_sample.emit_unit(stores, self)

    def _parts(self, index: int) -> list[str]:
        return [f"table[{len(Arguments._fields) + 3 * index + part}]" for part in range(3)]

    def _number(self, index: int, column: str) -> str:
        address, row, stride = self._parts(index)
        source = self._signature.sources[index]
        place = f"{address} + {self._row} * {row} + {column} * {stride}"
        return f"*(const {c_type(source.dtype)}*)({place})"

    @contextmanager
    def entries(self) -> Iterator[tuple[str, str]]:
        """Yield each entry's column and value."""
        source = self._signature.sources[0]
        if not source.index_dtypes:
            with self._emit.loop(0, "columns", unroll=4) as column:
                yield column, self._number(0, column)
            return
        values, starts, columns = Csr.of(source, self._parts(0))
        first = self._emit.let("long long", f"{starts}[{self._row}]")
        with self._emit.loop(0, f"{starts}[{self._row} + 1] - {first}", unroll=4) as entry:
            yield f"{columns}[{first} + {entry}]", f"{values}[{first} + {entry}]"

    def _state(self, index: int, entry: Any) -> str:
        wide, narrow, *_ = self._signature.shapes
        if index < wide:
            offset = f"{index} * array_stride + group * group_stride + {entry[0]} * column_stride"
            return f"((double*)wide)[{offset}]"
        return f"((double*)narrow)[group * {narrow} + {index - wide}]"

    def load(self, node: Node, entry: Any) -> str:
        if node.op == "state":
            expression = self._state(node.detail, entry)
        elif node.op == "data":
            expression = self._number(node.detail, "0") if node.detail else entry[1]
        elif node.op == "scalar":
            place = f"(long long){self._step} * {self._signature.shapes.scalars} + {node.detail}"
            expression = f"((const double*)scalars)[{place}]"
        else:
            expression = literal(node.detail)
        return self._emit.let("double", expression)

    def apply(self, node: Node, args: Sequence[str]) -> str:
        return self._emit.let(c_kind(node, "double"), OPERATIONS[node.op].format(*args))

    def store(self, node: Node, entry: Any, value: str) -> None:
        self._emit.line(f"{self._state(node.detail, entry)} = {value};")

    def new_sum(self) -> str:
        return self._emit.let("double", 0)

    def add(self, total: str, term: str) -> None:
        self._emit.line(f"{total} += {term};")

    def finish(self, total: str) -> str:
        return total


@lru_cache(CACHED_PROGRAMS)
def generate(signature: Signature) -> str:
    emit = Writer()
    with emit.scope('extern "C" __global__ void run(long long table_address)'):
        _Emitter(emit, signature).emit(per_sample.trace(signature.function, signature.shapes))
    return "\n".join(emit.lines) + "\n"


class _UncheckedRunner(NativeRunner):
    def _vectors(self, units: int, sparse: bool) -> tuple[int, bool]:
        return 1, False

    def _address(self, array: Any) -> int:
        return array.data.ptr

    def _call(self, signature: Signature, table: NDArray[np.int64]) -> None:
        uploaded = self._library.upload(table)
        self._in_use.append(uploaded)
        kernel = device.module(generate(signature), UNFUSED).get_function("run")
        blocks = ceil_divide(self._narrow.shape[0], THREADS)
        kernel((blocks, 1), (THREADS,), (np.int64(uploaded.data.ptr),))


def _trial_error(gpu: ArrayLibrary, signature: Signature, random: np.random.Generator) -> float:
    """Take a few synthetic rows through the kernel and through NumPy, and compare the two."""
    function, shapes, sources, *_ = signature
    data = [
        checks.synthetic_data(random, source, checks.ROWS, 1 if i else TRIAL_COLUMNS)
        for i, source in enumerate(sources)
    ]
    wide = random.normal(size=(shapes.wide, TRIAL_UNITS, TRIAL_COLUMNS))
    narrow = random.choice([0.0, 0.25, 1.0], (shapes.narrow, TRIAL_UNITS, 1))
    rows, scalars = (
        np.arange(checks.ROWS),
        random.uniform(0.25, 0.75, (checks.ROWS, shapes.scalars)),
    )
    results = []
    for library, kind in ((gpu, _UncheckedRunner), (NUMPY, EagerRunner)):
        runner: Any = kind(library, PerSampleJob(function, data))
        runner.write(library.upload(wide), library.upload(narrow))
        runner.run(rows, scalars)
        results.append(library.fetch(runner.read()))
    return checks.relative_error(results[0], results[1], [wide, narrow])


class Runner(_UncheckedRunner):
    """Checks the kernel first. Unless it `is_required`, a failure means eager execution."""

    def __init__(self, is_required: bool, gpu: Any, job: PerSampleJob) -> None:
        super().__init__(gpu, job)
        self._is_required, self._gpu, self._job = is_required, gpu, job
        self._is_checked = False
        self._eager: EagerRunner | None = None

    def run(self, rows: NDArray[np.int64], scalars: NDArray[np.float64]) -> None:
        if not (self._is_checked or self._eager):
            signature = self._signature(scalars.shape[1])
            with checks.tolerating(not self._is_required):
                key = hash(generate(signature)), self._gpu.number
                checks.verify(key, "float64", partial(_trial_error, self._gpu, signature))
                self._is_checked = True
            self._eager = None if self._is_checked else EagerRunner(self._gpu, self._job)
        if not self._eager:
            super().run(rows, scalars)
            return
        self._eager.write(*self.read())
        self._eager.run(rows, scalars)
        self.write(*self._eager.read())
