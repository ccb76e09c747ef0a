"""Whole models, sparse and in int8: python benchmarks/precision.py FOLDER [distilbert | smollm2]

It takes the models that the cases sst2-stages and short-2:4 of quality.py have kept, and the same FOLDER of text.
ONNX Runtime is timed too if onnxruntime and onnxscript are installed.
"""

import copy
import functools
import importlib.util
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import sparseframe as sf
from harness import NEW_TOKENS, PROMPT, against, decoder, print_machine, print_table
from quality import DISTILBERT, KEPT, SMOL, perplexity, predictions, sentences, windows
from sparseframe.evaluation.timing import median_seconds, with_dynamic_int8, with_onednn

SECONDS = 12


def reloaded(model, **settings):
    """The model from its checkpoint, with int8 embeddings, and the megabytes of that."""
    print(sf.compress(model := copy.deepcopy(model), **settings), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        saved = sf.save(sf.quantize(model, "embedding_bag", bits=8).model, folder)
        return sf.load(folder), saved.weight_bytes / 1e6


def exported(dense, ids, folder):
    """The files for ONNX Runtime, by their names in the table."""
    if not all(map(importlib.util.find_spec, ["onnxruntime", "onnxscript"])):
        return {}
    from onnxruntime.quantization import quantize_dynamic

    program = torch.onnx.export(dense, (ids,), input_names=["ids"], verbose=False)
    for value in program.model.graph.initializers.values():
        value.shape = None  # the quantizer transposes some, and would trip over the recorded shapes
    program.save(folder / "float32.onnx")
    quantize_dynamic(folder / "float32.onnx", folder / "int8.onnx", per_channel=True, reduce_range=True)
    return {f"ONNX Runtime, dense {name}": folder / f"{name}.onnx" for name in ("float32", "int8")}


def session(path, ids):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its threads would slow the next in turn
    return functools.partial(onnxruntime.InferenceSession(path, options).run, None, {"ids": ids.numpy()})


def print_times(make_calls, floor):
    columns = []
    for threads in 1, 2:
        torch.set_num_threads(threads)
        seconds = median_seconds(make_calls(), SECONDS)
        baseline = min(own for name, own in seconds.items() if "dense" in name and "int8" in name)
        speeds = {name: baseline / own for name, own in seconds.items()}
        cells = {name: against(s, floor) if name == "sparse int8" else f"{s:.2f}" for name, s in speeds.items()}
        columns += [[f"{1e3 * own:.0f}" for own in seconds.values()], cells.values()]
    print_table(["", "ms, 1 thread", "speed", "ms, 2 threads", "speed"], zip(seconds, *columns, strict=True))


def distilbert(folder):
    train, (dev, labels) = sentences(folder / "sst2-train.tsv")[0], sentences(folder / "sst2-dev.tsv")
    dense, pruned = AutoModelForSequenceClassification.from_pretrained(DISTILBERT), sf.load(KEPT / "distilbert-0.9")
    ours, megabytes = reloaded(pruned, weights="int8", activations="int8", data=train[:32])
    sf.compress(pruned)
    before, after = (100 * float((predictions(m, dev) == labels).float().mean()) for m in (pruned, ours))
    print(f"accuracy {after:.2f}, {against(abs(before - after), 0.5, at_most=True)} from float32's {before:.2f}")
    print(f"{against(megabytes, 40, at_most=True)} MB\n")

    ids = torch.randint(1000, 20000, (4, 128))
    models = {"dense float32": dense, "dense float32, oneDNN": with_onednn(dense, lambda m: m(ids))}
    models |= {"dense dynamic int8": with_dynamic_int8(dense), "sparse float32": pruned, "sparse int8": ours}
    calls = {name: functools.partial(model, ids) for name, model in models.items()}
    with tempfile.TemporaryDirectory() as scratch:
        files = exported(dense, ids, Path(scratch))
        print_times(lambda: calls | {name: session(path, ids) for name, path in files.items()}, 1.5)


def smollm2(folder):
    test, dense = (
        windows(folder / "wikitext2-test.txt", 16),
        AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32"),
    )
    ours, megabytes = reloaded(pruned := sf.load(KEPT / "smollm2-2of4-10"), weights="int8")
    sf.compress(pruned)
    before, after = perplexity(pruned, test), perplexity(ours, test)
    change = against(100 * abs(after / before - 1), 2, at_most=True)
    print(f"perplexity {after:.2f}, {change} % from float32's {before:.2f}; {megabytes:.0f} MB\n")

    models = {"dense float32": dense, "dense bfloat16": copy.deepcopy(dense).bfloat16()}
    models |= {"dense dynamic int8": with_dynamic_int8(dense), "sparse float32": pruned, "sparse int8": ours}
    calls = {name: decoder(model, test[0][:, : PROMPT + NEW_TOKENS]) for name, model in models.items()}
    print_times(lambda: calls, 1.15)


if __name__ == "__main__":
    CASES = {"distilbert": distilbert, "smollm2": smollm2}
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(CASES):
        sys.exit(__doc__)
    print_machine()
    with torch.no_grad():
        for case in sys.argv[2:] or CASES:
            CASES[case](Path(sys.argv[1]))
