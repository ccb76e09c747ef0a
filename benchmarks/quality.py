"""Quality after calibrated pruning and recovery: python benchmarks/quality.py FOLDER [CASE ...]

FOLDER holds WikiText-2, SST-2, STS-B and ImageNet pictures; docs/benchmarks.md names the files and says what they
are. All cases together take about six hours on two cores. The recovered models are kept in out/quality.
"""

import copy
import functools
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import families
import sparseframe as sf
from harness import against, print_machine
from sparseframe.evaluation.timing import median_seconds, with_onednn

SMOL, DISTILBERT = "HuggingFaceTB/SmolLM2-135M", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
KEPT = Path(__file__).parent.parent / "out" / "quality"
SPARE = 0.1  # minutes, for what recover does after its budget


def windows(path, count=None, model=SMOL):
    """Only the text that they need is tokenized: all of it would add 200 MB to the peak of memory."""
    text = path.read_text()[: count and 8 * 512 * count]
    tokens = AutoTokenizer.from_pretrained(model).encode(text, add_special_tokens=False, verbose=False)
    return list(torch.tensor(tokens[: len(tokens) // 512 * 512]).view(-1, 1, 512))[:count]


def sentences(path):
    rows = [line.split("\t") for line in path.read_text().splitlines()[1:]]
    tokenize = functools.partial(AutoTokenizer.from_pretrained(DISTILBERT), padding=True, return_tensors="pt")
    batches = [tokenize([text for text, _ in rows[k : k + 16]]) for k in range(0, len(rows), 16)]
    return batches, torch.tensor([int(label) for _, label in rows])


@torch.no_grad()
def perplexity(model, test):
    return float((sum(model(window, labels=window).loss for window in test) / len(test)).exp())


@torch.no_grad()
def predictions(model, batches):
    return torch.cat([model(**batch).logits.argmax(-1) for batch in batches])


def minutes_since(start):
    return (time.monotonic() - start) / 60


def language(folder, pattern, method, floor, recovered_floor=None, *, minutes=10, whole=False, scope="layer"):
    valid, test = windows(folder / "wikitext2-valid.txt"), windows(folder / "wikitext2-test.txt", 16)
    model = copy.deepcopy(dense := AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32"))
    start = time.monotonic()
    sf.prune(model, pattern, method, valid[:: len(valid) // 32 if whole else 1][:32], scope=scope)
    spent = minutes_since(start)
    print(f"  perplexity {against(perplexity(model, test), floor, at_most=True)} after {spent:.1f} minutes", flush=True)
    if recovered_floor:
        start = time.monotonic()
        print(" ", sf.recover(model, dense, valid if whole else valid[:32], minutes=minutes - spent - SPARE))
        spent += minutes_since(start)
        found = against(perplexity(model, test), recovered_floor, at_most=True)
        print(f"  perplexity {found} after {against(spent, minutes, at_most=True)} minutes in all")
        sf.save(model, KEPT / f"smollm2-{str(pattern).replace(':', 'of')}-{minutes}")
    assert sf.check_masks(model)


def classifier(folder, *stages):
    """Each stage is a pattern, the minutes of its recovery or None, and a floor. Times include the earlier stages."""
    train = sentences(folder / "sst2-train.tsv")[0]
    model, spent = copy.deepcopy(dense := AutoModelForSequenceClassification.from_pretrained(DISTILBERT)), 0
    for pattern, minutes, floor in stages:
        start = time.monotonic()
        sf.prune(model, pattern, "admm", train[:32])
        print(f"  {pattern}:", sf.recover(model, dense, train, minutes=minutes))
        spent += minutes_since(start)
        sf.save(model, KEPT / f"distilbert-{str(pattern).replace(':', 'of')}")
        saved_classifier(folder, copy.deepcopy(model), dense, floor, spent)


def saved_classifier(folder, model, dense, floor, spent):
    """Accuracy, size and speed are all those of the model that is loaded from the saved folder."""
    dev, labels = sentences(folder / "sst2-dev.tsv")
    sf.compress(model)
    with tempfile.TemporaryDirectory() as scratch:
        saved, model = sf.save(model, scratch), sf.load(scratch)
    before, after = predictions(dense, dev), predictions(model, dev)
    accuracy, agreement = (100 * float((after == other).float().mean()) for other in (labels, before))
    print(f"  accuracy {against(accuracy, floor)} after {against(spent, 30, at_most=True)} minutes")
    print(f"  dense accuracy {100 * float((before == labels).float().mean()):.2f}, agreement {agreement:.1f}%")

    batch = [{"input_ids": torch.randint(1000, 20000, (4, 128))}]
    models = {"ours": model, "torch": dense, "oneDNN": with_onednn(dense, lambda m: predictions(m, batch))}
    seconds = median_seconds({name: functools.partial(predictions, m, batch) for name, m in models.items()}, 8)
    speed = min(seconds["torch"], seconds["oneDNN"]) / seconds["ours"]
    print(
        f"  {saved.weight_bytes / 1e6:.0f} of {saved.dense_bytes / 1e6:.0f} MB, {speed:.2f} times the fastest dense",
        flush=True,
    )


def cost(folder):
    """sparsegpt at 2:4 on one thread. llm-compressor takes 203 CPU seconds where a dense evaluation takes 37."""
    torch.set_num_threads(1)
    valid, test = windows(folder / "wikitext2-valid.txt", 32), windows(folder / "wikitext2-test.txt", 16)
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32")
    start = time.process_time()
    sf.prune(model, "2:4", "sparsegpt", valid)
    middle, peak = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"  perplexity {against(perplexity(model, test), 106, at_most=True)}")  # zeros leave its time as it was
    ours, evaluation = middle - start, time.process_time() - middle
    ratio = against(ours / evaluation, round(203 / 37 / 2, 2), at_most=True)
    print(f"  {ours:.0f} CPU seconds, {ratio} evaluations, {against(peak, 1.45, at_most=True)} GB at the peak")


CASES = {
    "families": families.check,
    "wanda-2:4": lambda folder: language(folder, "2:4", "wanda", 175),
    "sparsegpt-2:4": cost,
    "sparsegpt-50": lambda folder: language(folder, 0.5, "sparsegpt", 50),
    "sensitivity-50": lambda folder: language(folder, 0.5, "admm", 45, scope="sensitivity"),
    "short-2:4": lambda folder: language(folder, "2:4", "admm", 82, 57),
    "short-50": lambda folder: language(folder, 0.5, "admm", 45, 38),
    "medium-2:4": lambda folder: language(folder, "2:4", "admm", 82, 40, minutes=30, whole=True),
    "medium-50": lambda folder: language(folder, 0.5, "admm", 45, 32, minutes=30, whole=True),
    "long-2:4": lambda folder: language(folder, "2:4", "admm", 82, 40, minutes=60, whole=True),
    "long-50": lambda folder: language(folder, 0.5, "admm", 45, 32, minutes=60, whole=True),
    "sst2-2:4": lambda folder: classifier(folder, ("2:4", 2, 90.0)),
    "sst2-80": lambda folder: classifier(folder, (0.8, 15, 89.5)),
    "sst2-90": lambda folder: classifier(folder, (0.9, None, 88.5)),
    "sst2-stages": lambda folder: classifier(folder, (0.8, 5, 89.5), (0.9, 14, 88.5)),
}

if __name__ == "__main__":
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(CASES):
        sys.exit(f"{__doc__}\nThe cases are {', '.join(CASES)}.")
    if len(names := sys.argv[2:] or list(CASES)) == 1:
        print(names[0], flush=True)
        CASES[names[0]](Path(sys.argv[1]))
    else:
        print_machine()
        for name in names:  # each in a process of its own, for the peak of memory
            subprocess.run([sys.executable, __file__, sys.argv[1], name], check=True)
