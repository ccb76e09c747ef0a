"""`sparseframe optimize --max-loss 1` on real models: the speed over dense int8, and the loss on unseen rows.

python benchmarks/optimize.py FOLDER [NAME ...] [--minutes 30]

FOLDER holds the evaluation sets that docs/benchmarks.md lists. The search gets the even rows of each development set.
The results are kept in out/optimize.
"""

import argparse
import functools
import os
import subprocess
import sys
import time
from pathlib import Path

import attrs
import torch
import transformers as hf
from torch import nn

import peers
import sparseframe as sf
from fused import DISTILBERT, batch_of
from harness import against, print_machine, steady_seconds
from sparseframe.model.reports import memory_bytes

KEPT = Path(__file__).parent.parent / "out" / "optimize"
TEXT = 4, 128
# By name: the model, its class, the calibration and development data, the timed shape, and the floor.
CASES = {
    "distilbert": (DISTILBERT, hf.AutoModelForSequenceClassification, "sst2-train.tsv", "sst2-dev.tsv", TEXT, 3),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", hf.AutoModel, "stsb-train.csv", "stsb-dev.csv", TEXT, 2),
    "ner": ("dslim/bert-base-NER", hf.AutoModelForTokenClassification, "ner-train.iob2", "ner-dev.iob2", TEXT, 2.2),
    "vit": (
        "google/vit-base-patch16-224",
        hf.AutoModelForImageClassification,
        "images/calibration",
        "images/evaluation.tsv",
        (1, 3, 224, 224),
        1.4,
    ),
    "resnet": (
        "microsoft/resnet-50",
        hf.AutoModelForImageClassification,
        "images/calibration",
        "images/evaluation.tsv",
        (1, 3, 224, 224),
        1.2,
    ),
}


@attrs.frozen
class Opened(sf.Report):
    model: nn.Module

    def __str__(self):
        return ""


@attrs.frozen
class Open(sf.Step):
    """Puts a checkpoint in the model's place, so that the pipeline measures that."""

    kind = "open"
    folder: Path

    def apply(self, model, context):
        return Opened(sf.load(self.folder))


def halves(path, name):
    """The files of the even and the odd rows. A CoNLL file's rows are its sentences."""
    separator = "\n\n" if path.suffix == ".iob2" else "\n"
    rows = path.read_text().strip().split(separator)
    header = [] if path.suffix == ".iob2" or ".jpg" in rows[0].lower() else [rows.pop(0)]
    if ".jpg" in rows[0].lower():
        rows = [f"{path.parent}/{row}" for row in rows]
    files = [KEPT / f"{name}-{half}{path.suffix}" for half in ("even", "odd")]
    for first, file in enumerate(files):
        file.write_text(separator.join([*header, *rows[first::2]]) + "\n")
    return files


def search(model, calibration, evaluation, rows, minutes, output):
    """In a process of its own, whose peak of memory in bytes this returns."""
    options = {"calibration": calibration, "evaluation": evaluation, "max-loss": 1, "minutes": minutes}
    options |= {"batch-size": rows, "output": output}
    process = subprocess.Popen(
        [sys.executable, "-m", "sparseframe", "optimize", model, *(f"--{k}={v}" for k, v in options.items())]
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert not status
    return 1024 * usage.ru_maxrss


@torch.no_grad()
def run(folder, name, minutes):
    model, kind, calibration, development, shape, floor = CASES[name]
    even, odd = halves(folder / development, name)
    start = time.monotonic()
    peak = search(model, folder / calibration, even, shape[0], minutes, KEPT / name)
    print(f"\n{name}: {against((time.monotonic() - start) / 60, round(1.1 * minutes, 1), at_most=True)} minutes")
    dense = kind.from_pretrained(model)
    print(f"  {against(peak / 1e9, round(4 * memory_bytes(dense) / 1e9 + 1, 2), at_most=True)} GB at the peak")
    processor = (hf.AutoImageProcessor if len(shape) == 4 else hf.AutoTokenizer).from_pretrained(model)
    for file, most in (even, 1), (odd, 2):
        main = sf.Pipeline([Open(KEPT / name)]).run(dense, evaluation=file, tokenizer=processor).quality[0]
        scores = f"{100 * main.before:.2f} -> {100 * main.after:.2f}"
        print(f"  {file.name}: {main.metric} {scores}, loss {against(main.loss, most, at_most=True)}")
    compare_speed(dense, KEPT / name, shape, floor)


@torch.no_grad()
def compare_speed(dense, result, shape, floor):
    batch = batch_of(shape)
    if "input_ids" in batch:
        batch["input_ids"] %= dense.config.vocab_size
    threads = torch.get_num_threads()
    calls = {peer: functools.partial(make(threads), batch) for peer, make in peers.prepared(dense, batch).items()}
    seconds = steady_seconds(calls | {"ours": functools.partial(sf.load(result), **batch)})
    print("  ms:", ", ".join(f"{who} {1e3 * own:.1f}" for who, own in seconds.items()))
    print(f"  {against(seconds['ONNX Runtime'] / seconds['ours'], floor)} times ONNX Runtime")
    print(f"  {min(map(seconds.get, calls)) / seconds['ours']:.2f} times the fastest peer", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--minutes", type=float, default=30)
    arguments = parser.parse_args()
    print_machine()
    KEPT.mkdir(parents=True, exist_ok=True)
    for case in arguments.names or CASES:
        run(arguments.folder.absolute(), case, arguments.minutes)
