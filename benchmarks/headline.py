"""Draws docs/headline.svg from the README's first table. It measures nothing, and needs the "plot" extra."""

import itertools
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

ROOT = Path(__file__).parent.parent
COLOURS = {"ONNX Runtime": "#b0b7c3", "OpenVINO": "#6b7686", "llama.cpp": "#d9a441", "sparseframe": "#1f6feb"}
BAR = 0.27


def cases():
    """Each one's name and quality, and each runtime's speed over the fastest peer."""
    lines = (ROOT / "README.md").read_text(encoding="utf-8").splitlines()
    table = next(list(own) for is_row, own in itertools.groupby(lines, lambda line: line[:1] == "|") if is_row)
    header, _, *rows = ([cell.strip(" *") for cell in line.split("|")[1:-1]] for line in table)
    for name, quality, *cells in rows:
        times = {key: float(cell) for key, cell in zip(header[2:], cells, strict=True) if cell and key in COLOURS}
        best = min(own for key, own in times.items() if key != "sparseframe")
        yield f"{name}\n{quality}", {key: best / own for key, own in times.items()}


def draw():
    figure = Figure(figsize=(9, 4.8), layout="constrained")
    axes = figure.subplots()
    names, speeds = zip(*cases(), strict=True)
    handles = {}
    for row, own in enumerate(speeds):
        for place, (key, speed) in enumerate(own.items()):
            handles[key] = axes.barh(row + BAR * (place - (len(own) - 1) / 2), speed, BAR, color=COLOURS[key])
        axes.bar_label(handles["sparseframe"], fmt="%.2f", padding=3, fontweight="bold", fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(names)), names, fontsize=9)
    axes.set_xlabel("Speed over the fastest other runtime, on two cores")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend([handles[key] for key in COLOURS], COLOURS, loc="lower right", frameon=False)
    return figure


if __name__ == "__main__":
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "headline"}):
        draw().savefig(ROOT / "docs/headline.svg", metadata={"Date": None})
