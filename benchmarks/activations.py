"""Speed and quality with sparse activations: python benchmarks/activations.py [FOLDER]

Without FOLDER, it times single layers. With one that holds wikitext2-valid.txt and wikitext2-test.txt, it measures
SmolLM2-135M instead.
"""

import copy
import functools
import sys
from pathlib import Path

import torch
from torch import nn

import sparseframe as sf
from harness import against, decoder, print_machine, print_table
from sparseframe.evaluation.timing import OneDnnLinear, median_seconds, with_onednn

WIDTH, COPIES = 4096, 4  # 256 MiB for each contender
CASES = [("threshold", 0.5, 1, 1.7), ("threshold", 0.7, 1, 2.8), ("channels", 0.5, 512, 1.7)]
OTHER_CASES = [("threshold", 0.5, rows) for rows in (2, 4, 8, 32, 512)] + [("top_k", 0.5, 1), ("nm", "2:4", 1)]
OTHER_CASES += [("channels", 0.5, rows) for rows in (1, 32)]


def layer_speed(strategy, pattern, rows):
    dense, x = nn.Sequential(nn.Linear(WIDTH, WIDTH)), torch.randn(COPIES, rows, WIDTH)
    sf.sparsify_activations(ours := copy.deepcopy(dense), pattern, strategy, [torch.randn(64, WIDTH)])
    expected = ours(x[0])
    sf.compress(ours)
    torch.testing.assert_close(ours(x[0]), expected, atol=1e-4, rtol=1e-4)

    count = COPIES if rows < 512 else 1
    contenders = {
        "linear": [copy.deepcopy(dense[0]) for _ in range(count)],
        "onednn": [OneDnnLinear(dense[0], rows) for _ in range(count)],
        "ours": [copy.deepcopy(ours[0]) for _ in range(3 * count if rows < 512 else 1)],  # it reads less of each
    }

    def turn(layers):
        for k, layer in enumerate(layers):
            layer(x[k % COPIES])

    seconds = median_seconds({name: functools.partial(turn, layers) for name, layers in contenders.items()}, 3, 15)
    each = {name: seconds[name] / len(layers) for name, layers in contenders.items()}
    return min(each["linear"], each["onednn"]) / each["ours"]


def at_each_thread_count(measure):
    found = []
    for threads in 1, 2:
        torch.set_num_threads(threads)
        found.append(measure())
    return found


def layers():
    table = []
    for *case, floor in CASES + [(*case, None) for case in OTHER_CASES]:
        speeds = at_each_thread_count(functools.partial(layer_speed, *case))
        table.append([*case, *(against(speed, floor) if floor else f"{speed:.2f}" for speed in speeds)])
    print_table(["4096 x 4096", "zeros", "rows", "1 thread", "2 threads"], table)


def decoding(dense, hooked, tokens):
    sf.compress(ours := copy.deepcopy(hooked))
    models = {"torch": dense, "oneDNN": with_onednn(dense, lambda model: model(tokens[:, :1])), "ours": ours}
    calls = {name: decoder(model, tokens) for name, model in models.items()}
    # Rounding moves a few inputs across their thresholds, so the logits agree only roughly.
    found, expected, plain = (
        call().log_softmax(-1) for call in (calls["ours"], decoder(hooked, tokens), calls["torch"])
    )
    assert (found - expected).norm() < (plain - expected).norm()

    def row():
        seconds = median_seconds(calls, 20, 32)
        times = " / ".join(f"{1e3 * each:.1f}" for each in seconds.values())
        return [
            torch.get_num_threads(),
            times,
            against(min(seconds["torch"], seconds["oneDNN"]) / seconds["ours"], 1.15),
        ]

    print_table(["threads", "ms a token: torch / oneDNN / ours", "speed at 40%"], at_each_thread_count(row))


def language_model(folder):
    from transformers import AutoModelForCausalLM

    from quality import SMOL, perplexity, windows

    valid, test = windows(folder / "wikitext2-valid.txt", 8), windows(folder / "wikitext2-test.txt", 16)
    dense, table = AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32"), []
    for share in 0.4, 0.25, 0.5:
        cells = []
        for scope in "layer", "sensitivity":
            model = copy.deepcopy(dense)
            report = sf.sparsify_activations(model, share, data=valid, evaluation=test[:2], scope=scope)
            cells += [f"{report.sparsity:.1%}", f"{perplexity(model, test):.2f}"]
            print(share, scope, *cells[-2:], file=sys.stderr, flush=True)
            if (share, scope) == (0.4, "layer"):
                decoding(dense, model, test[0])
        table.append([f"{share:.0%}", *cells])
    print_table(["target", "uniform: zeros", "perplexity", "sensitivity: zeros", "perplexity"], sorted(table))


if __name__ == "__main__":
    torch.manual_seed(0)
    print_machine()
    with torch.no_grad():
        language_model(Path(sys.argv[1])) if sys.argv[1:] else layers()
