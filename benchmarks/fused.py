"""Whole fused models against dense int8 in ONNX Runtime and OpenVINO, by turns in one process. Floors are in brackets.

It needs `pip install ".[peers]"`. Each result is checked against the same model run layer by layer.
"""

import argparse
import copy
import functools

import torch
import transformers

import peers
import sparseframe as sf
from harness import against, print_machine, print_table
from sparseframe.evaluation.timing import median_seconds, with_onednn

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
INT8 = {"weights": "int8", "activations": "int8"}
# For each model: its loader, and for each input shape and pattern the floor, if there is one.
MODELS = {
    "distilbert": (
        functools.partial(transformers.AutoModelForSequenceClassification.from_pretrained, DISTILBERT),
        {
            (4, 128): {"90% 1x4": 3.7, "75% 1x4": 2.1, "2:4": 1.35, None: 0.95, "90%": None, "80%": None},
            (1, 16): {"90% 1x4": 3.5, "75% 1x4": 2.1, "2:4": 1.35, None: 1.0, "90%": None, "80%": None},
        },
    ),
    "minilm": (
        functools.partial(transformers.AutoModel.from_pretrained, "sentence-transformers/all-MiniLM-L6-v2"),
        {
            (1, 7): {"2:4": 1.2, "50% 1x4": None, "75% 1x4": None, "80%": None, None: None},
            (4, 128): {"2:4": None, "50% 1x4": None, "75% 1x4": None, "80%": None, None: None},
        },
    ),
    "vit": (
        functools.partial(transformers.AutoModelForImageClassification.from_pretrained, "google/vit-base-patch16-224"),
        {(1, 3, 224, 224): {"75% 1x4": 2.0}},
    ),
}


def batch_of(shape):
    generator = torch.Generator().manual_seed(0)
    if len(shape) == 4:
        return {"pixel_values": torch.randn(shape, generator=generator)}
    ids = torch.randint(1000, 30000, shape, generator=generator)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def compressed(dense, pattern, **settings):
    model = copy.deepcopy(dense)
    if pattern is not None:
        sf.prune(model, pattern)
    report = sf.compress(model, **settings)
    assert {block.fused for block in report.blocks} == {"block"}
    return model


def check(model, batch, tolerance):
    """int8 inputs round now up and now down, so two ways of adding differ by about the rounding's own error."""
    body = model.base_model
    is_real = batch.get("attention_mask", torch.tensor(1)).bool()
    found = body(**batch)[0][is_real]
    expected = body(**batch, output_hidden_states=True)[0][is_real]  # which runs the layers
    assert 0 < (found - expected).norm() < tolerance * expected.norm(), (found - expected).norm() / expected.norm()


def timed(runners, batch, threads, seconds):
    torch.set_num_threads(threads)
    calls = {name: functools.partial(run, batch) for name, run in runners.items()}
    return {name: 1e3 * each for name, each in median_seconds(calls, seconds, 9).items()}


def runner(model):
    return lambda batch: model(**batch)


def compare(name, seconds):
    load, shapes = MODELS[name]
    dense = load()
    example = batch_of(max(shapes))
    makers = {"ONNX Runtime": peers.onnx_runtime(dense, example), "OpenVINO": peers.open_vino(dense, example)}
    models = {pattern: compressed(dense, pattern, **INT8) for pattern in next(iter(shapes.values()))}
    rows = {}
    for shape, floors in shapes.items():
        batch = batch_of(shape)
        for model in models.values():
            check(model, batch, 0.1)
        for threads in 1, 2:
            baselines = {peer: make(threads) for peer, make in makers.items()}
            for peer, run in baselines.items():
                assert run(batch).shape == dense(**batch)[0].shape, peer
            for pattern, floor in floors.items():
                found = timed(baselines | {"ours": runner(models[pattern])}, batch, threads, seconds)
                speed = min(map(found.get, baselines)) / found["ours"]
                times = " / ".join(f"{each:.3g}" for each in found.values())
                cell = f"{against(speed, floor) if floor else f'{speed:.2f}'}: {times}"
                rows.setdefault((" x ".join(map(str, shape)), pattern or "unpruned"), []).append(cell)
    print(f"{name}, int8. Speed over the faster peer: ms of {' / '.join(makers)} / ours")
    print_table(["input", "pattern", "1 thread", "2 threads"], [[*key, *cells] for key, cells in rows.items()])


def others(seconds):
    dense = MODELS["distilbert"][0]()
    full = batch_of((4, 128))
    padded = full | {"attention_mask": (torch.arange(128) < torch.tensor([[128], [70], [41], [17]])).long()}
    integer = compressed(dense, "90% 1x4", **INT8)
    check(integer, padded, 0.1)
    floats = {pattern: compressed(dense, pattern) for pattern in ("90%", "2:4")}
    baselines = {"loaded": runner(dense), "oneDNN": runner(with_onednn(dense, lambda model: model(**full)))}
    rows = {}
    for threads in 1, 2:
        found = timed({"full": runner(integer), "padded": lambda _: integer(**padded)}, full, threads, seconds)
        cell = against(found["padded"] / found["full"], 0.6, at_most=True)
        rows.setdefault("time of a batch that is half padding, over a full one's", []).append(cell)
        for (pattern, model), floor in zip(floats.items(), (3.3, 1), strict=True):
            check(model, padded, 1e-5)
            found = timed(baselines | {"ours": runner(model)}, full, threads, seconds)
            cell = against(min(map(found.get, baselines)) / found["ours"], floor)
            rows.setdefault(f"float32 at {pattern}, speed over the faster of torch and oneDNN", []).append(cell)
    print_table(["DistilBERT, 4 x 128", "1 thread", "2 threads"], [[key, *cells] for key, cells in rows.items()])


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(MODELS)} and others")
    parser.add_argument("--seconds", type=float, default=3, help="for each cell")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print_machine()
    for case in options.cases or [*MODELS, "others"]:
        if case == "others":
            others(options.seconds)
        else:
            compare(case, options.seconds)


if __name__ == "__main__":
    main()
