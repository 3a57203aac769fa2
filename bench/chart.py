"""Draw the README's chart, docs/speed.svg, from the first table in docs/benchmarks.md."""

from pathlib import Path

import numpy as np
from matplotlib import pyplot

DOCS = Path(__file__).parents[1] / "docs"
PEERS = {"scikit-learn": "#e69f00", "PyTorch": "#cc79a7", "JAX": "#0072b2"}


def ratios():
    """Return each network's ratio for each of PEERS. PyTorch's is that of its faster mode."""
    section = (DOCS / "benchmarks.md").read_text("utf-8").split("## Against the peers")[1]
    table = next(block for block in section.split("\n\n") if block.startswith("|"))
    head, _, *rows = ([cell.strip() for cell in line.split("|")] for line in table.splitlines())
    result = {}
    for row in (dict(zip(head, cells, strict=True)) for cells in rows):
        sklearn, eager, compiled, jax = (
            float(row[name].rstrip("x"))
            for name in ("scikit-learn", "torch", "torch.compile", "jax")
        )
        result[row["layers/batch"].replace("/", "\nbatch ")] = sklearn, min(eager, compiled), jax
    return result


if __name__ == "__main__":
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9})
    networks = ratios()
    figure, axes = pyplot.subplots(figsize=(8, 2.5), layout="constrained")
    for i, (peer, color) in enumerate(PEERS.items()):
        places, heights = (
            np.arange(len(networks)) + 0.27 * (i - 1),
            [r[i] for r in networks.values()],
        )
        axes.bar_label(
            axes.bar(places, heights, 0.25, color=color, label=f"against {peer}"), fmt="%.1fx"
        )
    axes.set_xticks(range(len(networks)), networks)
    axes.set(
        yticks=[], title="How many times as fast ann_accel trains, on two CPU cores in float32"
    )
    axes.margins(y=0.1)
    axes.spines[["left", "top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})
