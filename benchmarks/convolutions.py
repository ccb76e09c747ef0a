"""Convolutional networks against static int8 in ONNX Runtime and OpenVINO, by turns in one process.

It needs `pip install ".[peers]"`. Floors are in brackets. Each result is checked against its own weights in torch.
"""

import argparse
import copy
import functools
import tempfile

import torch
import transformers as hf

import peers
import sparseframe as sf
from fused import INT8, batch_of, milliseconds
from harness import against, print_machine, print_table
from sparseframe.model.compressed import densified
from sparseframe.model.reports import memory_bytes

BLOCKS = "85% 1x4"
RESNET = "microsoft/resnet-50"


def with_random_weights(config):
    """Its batch norms get the statistics of random pictures, so that no value dies away."""
    model = hf.AutoModelForImageClassification.from_config(config).train()
    for parameter in model.parameters():  # an export would merge equal ones, and ONNX Runtime then fails
        parameter.add_(torch.randn_like(parameter), alpha=1e-3)
    momenta = {norm: norm.momentum for norm in model.modules() if isinstance(norm, torch.nn.BatchNorm2d)}
    for norm in momenta:
        norm.momentum = 1
    model(**batch_of((8, 3, 224, 224)))
    for norm, momentum in momenta.items():
        norm.momentum = momentum
    return model.eval()


# For each model: its loader, its patterns in int8 with their floors, and those in float32.
MODELS = {
    "resnet": (
        functools.partial(hf.AutoModelForImageClassification.from_pretrained, RESNET),
        {None: 0.8, "2:4": None, "50% 1x4": None, BLOCKS: 2.0},
        {"2:4": None, "85%": 2.0, BLOCKS: 2.0},
    ),
    "mobilenet": (
        lambda: with_random_weights(hf.MobileNetV2Config(num_labels=1000)),
        {None: None, "75% 1x4": None},
        {},
    ),
    "convnext": (lambda: with_random_weights(hf.ConvNextConfig(num_labels=1000)), {None: None, "75% 1x4": None}, {}),
}


def compressed(dense, pattern, batch, **settings):
    """The model from its checkpoint, and its memory over the size of that."""
    model = copy.deepcopy(dense)
    if pattern is not None:
        sf.prune(model, pattern, data=[batch])
    sf.compress(model, **settings)
    with tempfile.TemporaryDirectory() as folder:
        size = sf.save(model, folder).weight_bytes
        model, layered = (sf.load(folder, fuse=fuse, mmap=False) for fuse in (True, False))
    fused, by_layers, exact = (each.base_model(**batch)[0] for each in (model, layered, densified(model)))
    assert (fused - exact).norm() < 1.5 * (by_layers - exact).norm() + 1e-4 * exact.norm()
    return model, memory_bytes(model) / size


def with_onednn(dense, batch):
    """Frozen, with folded batch norms and packed weights."""
    traced = torch.jit.trace(peers.Traceable(dense, None, batch), tuple(batch.values()))
    frozen = torch.jit.optimize_for_inference(traced)
    return lambda batch: frozen(*batch.values())


def compare(title, dense, makers, floors, batches, rounds, **settings):
    made = {pattern: compressed(dense, pattern, batches[-1], **settings) for pattern in floors}
    columns = {}
    for batch in batches:
        for threads in 1, 2:
            calls = {peer: functools.partial(make(threads), batch) for peer, make in makers.items()}
            calls |= {pattern: functools.partial(model, **batch) for pattern, (model, _) in made.items()}
            found = milliseconds(calls, threads, rounds)
            baseline = min(map(found.get, makers))
            speeds = {
                k: against(baseline / own, floors[k]) if floors.get(k) else f"{baseline / own:.2f}"
                for k, own in found.items()
            }
            columns[f"{len(batch['pixel_values'])} pictures, threads: {threads}"] = [
                f"{found[key]:.3g} ms, {speeds[key]}" for key in found
            ]
    columns["memory over checkpoint"] = [""] * len(makers) + [against(r, 1.3, at_most=True) for _, r in made.values()]
    names = [*makers, *(pattern or "unpruned" for pattern in floors)]
    print_table([title, *columns], zip(names, *columns.values(), strict=True))


@torch.no_grad()
def run(name, rounds):
    load, in_int8, in_floats = MODELS[name]
    dense = load()
    batches = [batch_of((count, 3, 224, 224)) for count in (1, 8)]
    compare(f"{name}, int8", dense, peers.prepared(dense, batches[1]), in_int8, batches, rounds, **INT8)
    if in_floats:
        frozen = with_onednn(dense, batches[0])
        last = copy.deepcopy(dense).to(memory_format=torch.channels_last)
        makers = {"oneDNN, frozen": lambda _: frozen, "oneDNN, channels last": lambda _: lambda batch: last(**batch)}
        compare(f"{name}, float32", dense, makers, in_floats, batches, rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=f"Some of {', '.join(MODELS)}.")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print_machine()
    for each in arguments.models:
        run(each, arguments.rounds)
