"""The code of one block of threads: a small writer of C, and access to a tile's values."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import count
from typing import NamedTuple

from ann_accel.backends.cuda.layout import THREADS, Buffer, Layout
from ann_accel.plan.graph import Node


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
    def loop(self, start: object, stop: object, step: object = 1) -> Iterator[str]:
        i = f"i{next(self._numbers)}"
        with self.scope(f"for (int {i} = {start}; {i} < {stop}; {i} += {step})"):
            yield i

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
    # Within a sweep, the rows are the tile's sequences that reach this time, from this one on.
    time: str | None = None
    first_sequence: str = "0"

    @property
    def position(self) -> str:
        """Return the first row's place among the step's entries of the row order."""
        return self.first_sequence if self.time else self.first_row


class Block:
    def __init__(self, emit: Writer, layout: Layout, tile: Tile) -> None:
        self.emit, self.layout, self.tile = emit, layout, tile
        # Outside products, each of the tile's rows has this many threads.
        self.lanes = THREADS // tile.most_rows
        self.row, self.lane = f"(thread / {self.lanes})", f"(thread % {self.lanes})"

    def columns(self, width: int) -> tuple[str, str]:
        """Return the tile's first column of a value, and one past its last."""
        first, most = self.tile.first_column, self.tile.most_columns
        return first, f"lesser({first} + {most}, {width})" if most else str(width)

    @contextmanager
    def each_element(self, width: int) -> Iterator[str]:
        """Loop over the columns that this thread has in `self.row`."""
        first, end = self.columns(width)
        with (
            self.emit.when(f"{self.row} < {self.tile.height}"),
            self.emit.loop(f"{first} + {self.lane}", end, self.lanes) as column,
        ):
            yield column

    def _element(self, node: Node, buffer: Buffer, row: str, column: str) -> str:
        if buffer.form == "shared":
            row = f"({row} - {self.tile.first_row})"
            column = f"{column} - {self.tile.first_column}"
            base = f"(real*)((char*)shared + {buffer.offset})"
        else:
            kind = "unsigned short" if buffer.form == "bfloat16" else "real"
            offset = (
                f"{buffer.offset_per_row} * capacity + {buffer.offset_per_step} * step_capacity"
            )
            base = f"({kind}*)(arena + {buffer.offset}LL + {offset})"
            if node.op in ("start", "store_carry"):  # These have a row for each sequence.
                row = f"{row} - {self.tile.first_row} + {self.tile.position}"
            if buffer.form == "transposed":
                row, column = column, row
            row = f"(long long)({row})"
        return f"({base})[{row} * {buffer.stride} + {column}]"

    def at(self, row: str) -> str:
        """Return the row of the whole value, for a row of the tile."""
        return f"({self.tile.first_row} + {row})"

    def load(self, node: Node, row: str, column: str, form: str = "plain") -> str:
        buffers = self.layout.buffers[node]
        return self._element(node, buffers.get("shared") or buffers[form], row, column)

    def store(self, node: Node, row: str, column: str, value: str) -> None:
        """Write to every copy that the value has."""
        for form, buffer in self.layout.buffers[node].items():
            stored = f"bfloat16({value})" if form == "bfloat16" else value
            self.emit.line(f"{self._element(node, buffer, row, column)} = {stored};")

    def reduce(self, value: str, combine: str, threads: int, used: int) -> str:
        """Combine a value over each run of so many threads, of which the first `used` matter."""
        emit, place = self.emit, f"thread % {threads}"
        emit.line(f"scratch[thread] = {value};")
        emit.synchronize()
        for level in reversed(range((min(used, threads) - 1).bit_length())):
            with emit.when(f"{place} < {1 << level}"):
                pair = ("scratch[thread]", f"scratch[thread + {1 << level}]")
                emit.line(f"scratch[thread] = {combine.format(*pair)};")
            emit.synchronize()
        result = emit.let("real", f"scratch[thread - {place}]")
        emit.synchronize()
        return result
