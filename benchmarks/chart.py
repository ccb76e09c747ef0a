"""Draws docs/speed.svg: one layer's speed against its sparsity, with the dense baselines. Needs the "plot" extra."""

from pathlib import Path

import torch
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from harness import check, compressed, dense_baselines, print_machine, pruned_linear, seconds_per_call

SHAPE, SHARES, BEYOND = (3072, 768), [50, 60, 70, 80, 90, 95], 2**26
BOTH = {"weights": "int8", "activations": "int8"}
COLOURS = {"float32": "C0", "bfloat16": "C2", "int8": "C1"}
LINES = {  # for each row count: the arguments of compress, and the blocks
    512: {"float32": ({}, ""), "int8, inputs too": (BOTH, ""), "the same, in blocks of 1 x 4": (BOTH, " 1x4")},
    1: {"float32": ({}, ""), "bfloat16": ({"weights": "bfloat16"}, ""), "int8": ({"weights": "int8"}, "")},
}


def measure(rows):
    """Speeds over the fastest dense float32, by precision for the baselines, and by line and pattern for ours."""
    x, total, contenders = torch.randn(rows, SHAPE[1]), BEYOND * (rows == 1), {}
    for weights in COLOURS:
        baselines = dense_baselines(pruned_linear(SHAPE, 0.0), weights, rows, total)
        contenders |= {(weights, name): baseline for name, baseline in baselines.items()}
    for label, (settings, blocks) in LINES[rows].items():
        for share in SHARES + ["2:4"] * (not blocks):
            dense = pruned_linear(SHAPE, share if share == "2:4" else f"{share}%{blocks}")
            layers = compressed(dense, rows, total, **settings, layout="nm" if share == "2:4" else "csr")
            check(layers[0], dense, x, 0.02)
            contenders["ours", label, share] = layers, torch.float32
    seconds = seconds_per_call(contenders, x, 5)
    dense = {weights: min(s for key, s in seconds.items() if key[0] == weights) for weights in COLOURS}
    ours = {key[1:]: s for key, s in seconds.items() if key[0] == "ours"}
    return ({key: dense["float32"] / s for key, s in times.items()} for times in (dense, ours))


def draw(axes, rows):
    dense, ours = measure(rows)
    for weights, speed in dense.items():
        axes.axhline(speed, color=COLOURS[weights], linestyle=":", label=f"torch, dense {weights}")
    for label, (settings, blocks) in LINES[rows].items():
        colour = COLOURS[settings.get("weights", "float32")]
        axes.plot(
            SHARES, [ours[label, share] for share in SHARES], "s--" if blocks else "o-", color=colour, label=label
        )
        if not blocks:
            axes.plot(50, ours[label, "2:4"], "*", color=colour, markersize=13, markeredgecolor="black")
    axes.set(
        title="512 rows" if rows > 1 else "1 row, beyond the cache", xlabel="% zeros (stars are 2:4)", yscale="log"
    )
    axes.yaxis.set_major_locator(LogLocator(2))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.legend(fontsize="small", ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.15))


if __name__ == "__main__":
    print_machine()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    figure = Figure((10, 5), layout="constrained")
    for axes, rows in zip(figure.subplots(1, 2), LINES, strict=True):
        draw(axes, rows)
    figure.supylabel("speed over the fastest dense float32")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(Path(__file__).parent.parent / "docs" / "speed.svg", metadata={"Date": None})
