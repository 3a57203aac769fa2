"""Products whose left operand is a batch of a wide CSR matrix, which is read in place."""

from collections.abc import Iterator
from typing import NamedTuple

from ann_accel.backends.compiled import DataFormat
from ann_accel.backends.cpu.frame import Frame, Tile
from ann_accel.backends.cpu.transfers import Entries
from ann_accel.backends.cpu.values import INT, Index, Pointer, Value
from ann_accel.plan.graph import Node

LINK_WORDS = 3  # for each of a batch's entries: the next link, the entry's number, its batch row
ENTRIES_AHEAD = 12  # how far ahead to prefetch weights, which are scattered in memory


class Chains(NamedTuple):
    """A worker's linked lists of the batch's entries, one for each block of the weights' rows."""

    heads: Pointer
    links: Pointer  # Link 0 is unused, and ends a list.

    @classmethod
    def of(cls, frame: Frame, node: Node) -> "Chains":
        heads = frame.array("chains", INT)
        return cls(heads, heads + frame.layout.blocks(node.shape))


def emit_chains(frame: Frame, node: Node, source: DataFormat) -> None:
    """Emit the sorting of a batch's entries into the blocks of `node`, which is X.T @ b."""
    emit, layout = frame.emit, frame.layout
    entries = Entries(frame, node.args[0], source)
    heads, links = Chains.of(frame, node)
    used = emit.variable(emit.value(0))
    with emit.loop(0, layout.blocks(node.shape)) as block:
        (heads + block).store(0)
    with emit.loop(0, frame.of_step("counts")) as row, emit.loop(*entries.span(row)) as entry:
        link = used.load() + LINK_WORDS
        used.store(link)
        head = heads + entries.column(entry) // layout.block_height(node.shape)
        for i, word in enumerate((head.load(), entry, row)):
            (links + link + i).store(word)
        head.store(link)


def _offsets(frame: Frame, node: Node) -> range:
    return range(0, frame.layout.columns(node.shape[1]).panel_width, frame.layout.lanes)


def emit_sparse_product(frame: Frame, node: Node, source: DataFormat, tile: Tile) -> None:
    emit_part = _emit_rows if node.by_row else _emit_block
    emit_part(frame, node, Entries(frame, node.args[0], source), tile)


def _emit_rows(frame: Frame, node: Node, entries: Entries, tile: Tile) -> None:
    """Emit X @ b for a tile of the batch's rows."""
    emit, layout, offsets = frame.emit, frame.layout, _offsets(frame, node)
    b = frame.view(layout.buffers[node.args[1]])
    c = frame.view(layout.buffers[node], tile.first_row)
    with emit.loop(0, tile.height) as row:
        first, last = entries.span(tile.first_row + row)
        with emit.loop(0, layout.columns(node.shape[1]).panels) as panel:
            totals = [emit.variable(emit.value(0.0, frame.vector)) for _ in offsets]
            with emit.loop(first, last) as entry:
                coming = b.at(entries.column((entry + ENTRIES_AHEAD).at_most(last - 1)), panel)
                x = entries.value(entry).splat(layout.lanes)
                weights = b.at(entries.column(entry), panel)
                for offset, total in zip(offsets, totals, strict=True):
                    (coming + offset).prefetch()
                    total.store(x.multiply_add((weights + offset).load(layout.lanes), total.load()))
            for offset, total in zip(offsets, totals, strict=True):
                c.at(row, panel, offset).store(total.load())


def _emit_block(frame: Frame, node: Node, entries: Entries, tile: Tile) -> None:
    """Emit one tile of X.T @ b."""
    emit, layout, offsets = frame.emit, frame.layout, _offsets(frame, node)
    b = frame.view(layout.buffers[node.args[1]])
    c = frame.view(layout.buffers[node], tile.first_row)
    assert tile.panel is not None
    with emit.loop(0, tile.height) as row:
        for offset in offsets:
            c.at(row, tile.panel, offset).store(emit.value(0.0, frame.vector))
    for entry, row in _chain(frame, node, tile.first_row // layout.block_height(node.shape)):
        x = entries.value(entry).splat(layout.lanes)
        own = entries.column(entry) - tile.first_row
        for offset in offsets:
            term, total = b.at(row, tile.panel, offset), c.at(own, tile.panel, offset)
            total.store(x.multiply_add(term.load(layout.lanes), total.load(layout.lanes)))


def _chain(frame: Frame, node: Node, block: Index) -> Iterator[tuple[Value, Value]]:
    """Yield inside a loop over a block's entries, with each one's number and batch row."""
    heads, links = Chains.of(frame, node)
    link = frame.emit.variable((heads + block).load())
    with frame.emit.repeat(lambda: link.load().not_equal(0)):
        following, entry, row = ((links + link.load() + i).load() for i in range(LINK_WORDS))
        yield entry, row
        link.store(following)
