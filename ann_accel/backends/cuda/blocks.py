"""The code of one thread block: a small writer of C, and loads and stores within a tile."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from typing import NamedTuple

from ann_accel.backends.cuda.launches import THREADS
from ann_accel.backends.cuda.layout import Layout, Place, SharedTile, storage_of
from ann_accel.plan.graph import Node
from ann_accel.plan.schedule import Kernel

WARP = 32

# A `Pack` is a few neighbouring numbers, which one instruction moves. `load` and `store` convert
# between a pack in memory and one of `real` numbers. Their overloads for `real` compile faster.
PACKS = """\
struct bfloat16 {
  unsigned short bits;
  bfloat16() = default;
  __device__ explicit bfloat16(float x) {  // rounds to nearest, ties to even
    unsigned all = __float_as_uint(x);
    bits = x != x ? 0x7fc0 : (all + 0x7fff + (all >> 16 & 1)) >> 16;
  }
  __device__ operator float() const { return __uint_as_float((unsigned)bits << 16); }
};
template <int N, class T = real>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack { T at[N]; };
template <int N> __device__ __forceinline__ Pack<N> load(const real* address) {
  return *(const Pack<N>*)address;
}
template <int N> __device__ __forceinline__ void store(real* address, Pack<N> values) {
  *(Pack<N>*)address = values;
}
template <int N, class T> __device__ __forceinline__ Pack<N> load(const T* address) {
  const Pack<N, T> stored = *(const Pack<N, T>*)address;
  Pack<N> values;
  #pragma unroll
  for (int i = 0; i < N; i++) values.at[i] = (real)stored.at[i];
  return values;
}
template <int N, class T> __device__ __forceinline__ void store(T* address, Pack<N> values) {
  Pack<N, T> stored;
  #pragma unroll
  for (int i = 0; i < N; i++) stored.at[i] = (T)values.at[i];
  *(Pack<N, T>*)address = stored;
}
__device__ inline int lesser(int a, int b) { return a < b ? a : b; }"""


class Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth = 0
        self._numbers = count()

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def let(self, kind: str, expression: object) -> str:
        """Declare a variable, and return its name."""
        name = f"v{next(self._numbers)}"
        self.line(f"{kind} {name} = {expression};")
        return name

    def packs(self, size: int, *shape: int) -> str:
        """Declare a pack of zeros, or an array of such packs, and return its name."""
        name = f"v{next(self._numbers)}"
        self.line(f"Pack<{size}> {name}{''.join(f'[{n}]' for n in shape)} = {{}};")
        return name

    @contextmanager
    def scope(self, header: str = "") -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def when(self, condition: str) -> AbstractContextManager[None]:
        return self.scope(f"if ({condition})")

    @contextmanager
    def loop(
        self, start: object, stop: object, step: object = 1, unroll: int = 1, once: bool = False
    ) -> Iterator[str]:
        """A loop that is known to run at most `once` becomes a branch, which compiles faster."""
        i = f"i{next(self._numbers)}"
        if once:
            header = f"if (const int {i} = {start}; {i} < {stop})"
        else:
            self.line(f"#pragma unroll {unroll}")
            header = f"for (int {i} = {start}; {i} < {stop}; {i} += {step})"
        with self.scope(header):
            yield i

    def unrolled(self, times: int) -> AbstractContextManager[str]:
        """Loop with an index that is known when compiling, so that arrays stay in registers."""
        return self.loop(0, times, unroll=times, once=times == 1)

    def synchronize(self) -> None:
        self.line("__syncthreads();")


class Tile(NamedTuple):
    """C expressions for a block's tile. Rows count from its first, and columns from zero."""

    number: str
    first_row: str
    height: str
    most_rows: int
    first_column: str = "0"
    most_columns: int = 0  # 0: each value's whole width
    # In a loop over time, the rows are those sequences from `first_sequence` on that reach `time`.
    time: str | None = None
    first_sequence: str = "0"

    @property
    def position(self) -> str:
        """Return the first row's place among the step's entries of the row order."""
        return self.first_sequence if self.time else self.first_row


class ThreadBlock:
    """Emits a kernel's accesses to its tile. Buffer n is the C variable `b<n>`."""

    def __init__(self, emit: Writer, layout: Layout, tile: Tile, kernel: Kernel) -> None:
        self.emit, self.layout, self.tile, self.kernel = emit, layout, tile, kernel
        # Outside products, each of the tile's rows has this many threads.
        self.lanes = THREADS // tile.most_rows
        self.row, self.lane = f"(thread / {self.lanes})", f"(thread % {self.lanes})"

    def columns(self, width: int) -> tuple[str, str]:
        """Return the tile's first column of a value, and one past its last."""
        first, most = self.tile.first_column, self.tile.most_columns
        return first, f"lesser({first} + {most}, {width})" if most else str(width)

    @contextmanager
    def each_pack(self, width: int, size: int = 1) -> Iterator[str]:
        """Loop over the first columns of the packs that this thread has in `self.row`."""
        (first, end), step = self.columns(width), self.lanes * size
        once = (self.tile.most_columns or width) <= step
        with (
            self.emit.when(f"{self.row} < {self.tile.height}"),
            self.emit.loop(f"{first} + {self.lane} * {size}", end, step, once=once) as column,
        ):
            yield column

    def at(self, row: str) -> str:
        """Return the row of the whole value, for a row of the tile."""
        return f"({self.tile.first_row} + {row})"

    def _address(self, node: Node, place: Place, row: str, column: str) -> str:
        tile = self.tile
        if isinstance(place, SharedTile):
            within = f"({row} - {tile.first_row}) * {place.stride} + {column} - {tile.first_column}"
            return f"shared + {place.offset} + ({within})"
        if storage_of(node).op == "start":  # It has a row for each sequence.
            row = f"{row} - {tile.first_row} + {tile.position}"
        return f"b{place.number} + (long long)({row}) * {place.stride} + ({column})"

    def load(self, node: Node, row: str, column: str, size: int = 1) -> str:
        """Return an expression for the pack that starts at an element of a value."""
        place = self.layout.source(node, self.kernel)
        return f"load<{size}>({self._address(node, place, row, column)})"

    def element(self, node: Node, row: str, column: str) -> str:
        return f"{self.load(node, row, column)}.at[0]"

    def store(self, node: Node, row: str, column: str, pack: str) -> None:
        """Write a pack to every copy that the value has."""
        for place in self.layout.destinations(node):
            self.emit.line(f"store({self._address(node, place, row, column)}, {pack});")

    def store_element(self, node: Node, row: str, column: str, value: str) -> None:
        self.store(node, row, column, f"Pack<1>{{{{(real){value}}}}}")

    def reduce(self, total: str, combine: str, threads: int, used: int) -> None:
        """Combine a variable over each group of `threads` threads, into the group's first.

        Only the first `used` threads of each group have anything to add.
        """
        emit, used = self.emit, min(used, threads)
        for level in reversed(range((min(used, WARP) - 1).bit_length())):
            other = emit.let("real", f"__shfl_down_sync(~0u, {total}, {1 << level})")
            emit.line(f"{total} = {combine.format(total, other)};")
        if used > WARP:
            emit.line(f"if (thread % {WARP} == 0) shared[thread / {WARP}] = {total};")
            emit.synchronize()
            with emit.when(f"thread % {threads} == 0"), emit.unrolled((used - 1) // WARP) as i:
                other = emit.let("real", f"shared[thread / {WARP} + 1 + {i}]")
                emit.line(f"{total} = {combine.format(total, other)};")
            emit.synchronize()
