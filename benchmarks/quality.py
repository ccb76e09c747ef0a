"""Quality after calibrated pruning and recovery: python benchmarks/quality.py FOLDER [CASE ...]

FOLDER holds wikitext2-valid.txt, wikitext2-test.txt, sst2-train.tsv and sst2-dev.tsv; docs/benchmarks.md says what they
are. Each case is a pipeline file, run in a process of its own. All of them take about four hours on two cores.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import sparseframe as sf
from harness import print_machine

SMOL = """
model.name = "HuggingFaceTB/SmolLM2-135M"
[data]
calibration = '{folder}/wikitext2-valid.txt'
calibration_limit = 32
evaluation = '{folder}/wikitext2-test.txt'
evaluation_limit = 16
"""
DISTILBERT = """
model.name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
[data]
calibration = '{folder}/sst2-train.tsv'
evaluation = '{folder}/sst2-dev.tsv'
text_column = "sentence"
"""
SAME_WINDOWS = SMOL + "recovery_limit = 32\n"


def prune(pattern, method="admm", scope="layer"):
    return f'[[steps]]\nkind = "prune"\npattern = "{pattern}"\nmethod = "{method}"\nscope = "{scope}"\n'


def recover(minutes):
    return f'[[steps]]\nkind = "recover"\nminutes = {minutes}\n'


# For each case: the file, the floor, and the minutes that its steps may take.
CASES = {
    "wanda-2:4": (SMOL + prune("2:4", "wanda"), 175, None),
    "sparsegpt-2:4": (SMOL + prune("2:4", "sparsegpt"), 106, None),
    "sparsegpt-50": (SMOL + prune("50%", "sparsegpt"), 50, None),
    "admm-2:4": (SMOL + prune("2:4"), 82, None),
    "admm-50": (SMOL + prune("50%"), 45, None),
    "sensitivity-50": (SMOL + prune("50%", scope="sensitivity"), 45, None),
    "short-2:4": (SAME_WINDOWS + prune("2:4") + recover(7), 57, 10),
    "short-50": (SAME_WINDOWS + prune("50%") + recover(7), 38, 10),
    "long-2:4": (SMOL + prune("2:4") + recover(56), 40, 60),
    "long-50": (SMOL + prune("50%") + recover(56), 32, 60),
    "sst2-2:4": (DISTILBERT + prune("2:4") + recover(5), 90.0, 30),
    "sst2-80": (DISTILBERT + prune("80%", scope="sensitivity") + recover(5), 89.5, 30),
    "sst2-90": (DISTILBERT + prune("90%", scope="sensitivity") + recover(15), 88.5, 30),
}


def run_case(folder, name):
    text, floor, allowed = CASES[name]
    marks = []

    def progress(stage, done, total):
        if stage == "load" or (stage == "evaluate" and done == 0):
            marks.append(time.monotonic())

    with tempfile.TemporaryDirectory() as scratch:
        (path := Path(scratch, "case.toml")).write_text("measure.latency = false\n" + text.format(folder=folder))
        report = sf.Pipeline.from_toml(path).run(progress=progress)
    assert sf.check_masks(report.model)
    quality, minutes = report.quality[0], (marks[-1] - marks[-2]) / 60
    before, after = (value * (100 if quality.metric == "accuracy" else 1) for value in (quality.before, quality.after))
    misses = after < floor if quality.metric == "accuracy" else after > floor
    print(
        f"| {name} | {quality.metric} | {before:.2f} | {after:.2f} ({'MISSES ' * misses}{floor}) | {minutes:.1f}"
        + (f" ({'MISSES ' * (minutes > allowed)}{allowed})" if allowed else "")
        + f" | {report.quality[1].after:.1%} |"
    )
    print(*report.steps, sep="\n", file=sys.stderr)


def cost_of_sparsegpt(folder):
    """On one thread, in a process that holds nothing else: CPU seconds beside a dense evaluation's, and the peak."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(1)
    name = "HuggingFaceTB/SmolLM2-135M"
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype="float32"), AutoTokenizer.from_pretrained(name)
    valid, test = (
        torch.tensor(tokenizer.encode(text, add_special_tokens=False, verbose=False)[: 512 * count]).view(-1, 1, 512)
        for text, count in (
            (Path(folder, f"wikitext2-{s}.txt").read_text(), n) for s, n in (("valid", 32), ("test", 16))
        )
    )
    start = time.process_time()
    sf.prune(model, "2:4", "sparsegpt", list(valid))
    middle, peak = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    with torch.no_grad():  # the layers are still dense, so zeros make no difference to the time
        loss = sum(model(window, labels=window).loss for window in test) / len(test)
    ours, evaluation = middle - start, time.process_time() - middle
    found = {"CPU seconds": ours, "of an evaluation": evaluation, "ratio (2.74)": ours / evaluation}
    found |= {"peak GB (1.45)": peak / 1e9, "perplexity (106)": float(loss.exp())}
    print("\nsparsegpt:", json.dumps({key: round(value, 2) for key, value in found.items()}))


if __name__ == "__main__":
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= {*CASES, "cost"}:
        sys.exit(f"{__doc__}\nThe cases are {', '.join(CASES)} and cost.")
    folder, names = Path(sys.argv[1]).resolve(), sys.argv[2:] or [*CASES, "cost"]
    if len(names) == 1:
        cost_of_sparsegpt(folder) if names == ["cost"] else run_case(folder, names[0])
    else:
        print_machine()
        print(
            "| case | measure | dense | pruned (floor) | minutes (limit) | agreement |\n" + "| --- " * 6 + "|",
            flush=True,
        )
        for name in names:
            subprocess.run([sys.executable, __file__, folder, name], check=True)
