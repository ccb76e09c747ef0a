"""Whole fused models against dense int8 in ONNX Runtime and OpenVINO, by turns in one process. Floors are in brackets.

It needs `pip install ".[peers]"`. Each result is checked against the pruned model in torch's float32.
"""

import argparse
import copy
import functools
import operator

import torch
import transformers

import peers
import sparseframe as sf
from harness import against, print_machine, print_table, steady_seconds
from sparseframe.evaluation.timing import with_onednn

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
INT8 = {"weights": "int8", "activations": "int8"}
PATTERNS = [None, "2:4", "50% 1x4", "75% 1x4", "90% 1x4", "80%", "90%"]
# For each model: its loader, its patterns, and for each input shape the floors.
MODELS = {
    "distilbert": (
        functools.partial(transformers.AutoModelForSequenceClassification.from_pretrained, DISTILBERT),
        PATTERNS,
        {
            (4, 128): {"90% 1x4": 3.7, "75% 1x4": 2.1, "2:4": 1.35, None: 0.95},
            (1, 16): {"90% 1x4": 3.5, "75% 1x4": 2.1, "2:4": 1.35, None: 1.0},
        },
    ),
    "minilm": (
        functools.partial(transformers.AutoModel.from_pretrained, "sentence-transformers/all-MiniLM-L6-v2"),
        PATTERNS,
        {(4, 128): {}, (1, 7): {"2:4": 1.2}},
    ),
    "vit": (
        functools.partial(transformers.AutoModelForImageClassification.from_pretrained, "google/vit-base-patch16-224"),
        [None, "2:4", "75% 1x4"],
        {(1, 3, 224, 224): {"75% 1x4": 2.0}},
    ),
}


def batch_of(shape):
    generator = torch.Generator().manual_seed(0)
    if len(shape) == 4:
        return {"pixel_values": torch.randn(shape, generator=generator)}
    ids = torch.randint(1000, 30000, shape, generator=generator)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def compressed(dense, pattern, batches, **settings):
    """On the `batches`, it is about as close to the exact result as its own layers are."""
    model = copy.deepcopy(dense)
    if pattern is not None:
        sf.prune(model, pattern)
    expected = [hidden_states(model, batch) for batch in batches]
    report = sf.compress(model, **settings)
    assert {block.fused for block in report.blocks} == {"block"}
    for batch, exact in zip(batches, expected, strict=True):
        fused = hidden_states(model, batch)
        by_layers = hidden_states(model, batch, output_hidden_states=True)
        assert not torch.equal(fused, by_layers)
        assert (fused - exact).norm() < 1.5 * (by_layers - exact).norm() + 1e-5 * exact.norm()
    return model


def hidden_states(model, batch, **options):
    is_real = batch.get("attention_mask", torch.tensor(1)).bool()
    return model.base_model(**batch, **options)[0][is_real]


def milliseconds(calls, threads, rounds):
    torch.set_num_threads(threads)
    return {name: 1e3 * seconds for name, seconds in steady_seconds(calls, rounds).items()}


def compare(name, rounds):
    load, patterns, shapes = MODELS[name]
    dense = load()
    batches = [batch_of(shape) for shape in shapes]
    makers = peers.prepared(dense, batches[0])
    models = {pattern: compressed(dense, pattern, batches, **INT8) for pattern in patterns}
    columns = {}
    for (shape, floors), batch in zip(shapes.items(), batches, strict=True):
        for threads in 1, 2:
            calls = {peer: functools.partial(make(threads), batch) for peer, make in makers.items()}
            calls |= {pattern: functools.partial(model, **batch) for pattern, model in models.items()}
            found = milliseconds(calls, threads, rounds)
            baseline = min(map(found.get, makers))
            cells = []
            for key, own in found.items():
                speed = against(baseline / own, floors[key]) if key in floors else f"{baseline / own:.2f}"
                cells.append(f"{own:.3g} ms, {speed}")
            columns[f"{' x '.join(map(str, shape))}, threads: {threads}"] = cells
    names = [*makers, *(pattern or "unpruned" for pattern in patterns)]
    print_table([f"{name}, int8", *columns], zip(names, *columns.values(), strict=True))


def padding(rounds):
    full = batch_of((4, 128))
    padded = full | {"attention_mask": (torch.arange(128) < torch.tensor([[128], [70], [41], [17]])).long()}
    model = compressed(MODELS["distilbert"][0](), "90% 1x4", [padded], **INT8)
    calls = {"full": functools.partial(model, **full), "padded": functools.partial(model, **padded)}
    times = [milliseconds(calls, threads, rounds) for threads in (1, 2)]
    cells = [against(found["padded"] / found["full"], 0.6, at_most=True) for found in times]
    print_table(["DistilBERT at 90% 1x4", "1 thread", "2 threads"], [["half padding, over a full batch", *cells]])


def float32(rounds):
    """Over the faster of torch and oneDNN, which no pattern may lose to."""
    patterns = ["2:4", "80%", "90%"]
    rows = []
    for name in "distilbert", "minilm":
        load, _, shapes = MODELS[name]
        dense = load()
        batches = {shape: batch_of(shape) for shape in shapes}
        models = {pattern: compressed(dense, pattern, batches.values()) for pattern in patterns}
        for shape, batch in batches.items():
            baselines = {"torch": dense, "oneDNN": with_onednn(dense, operator.methodcaller("__call__", **batch))}
            calls = {key: functools.partial(model, **batch) for key, model in (baselines | models).items()}
            floors = dict.fromkeys(patterns, 1) | ({"90%": 3.3} if (name, shape) == ("distilbert", (4, 128)) else {})
            for threads in 1, 2:
                found = milliseconds(calls, threads, rounds)
                baseline = min(map(found.get, baselines))
                cells = [against(baseline / found[pattern], floor) for pattern, floor in floors.items()]
                rows.append([name, " x ".join(map(str, shape)), threads, f"{baseline:.3g}", *cells])
    print_table(["float32", "input", "threads", "dense, ms", *patterns], rows)


CASES = {name: functools.partial(compare, name) for name in MODELS} | {"padding": padding, "float32": float32}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(CASES)}")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print_machine()
    for case in options.cases or CASES:
        CASES[case](options.rounds)


if __name__ == "__main__":
    main()
