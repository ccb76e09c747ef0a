"""A language model, sparse and in int8: python benchmarks/precision.py FOLDER

It takes the model that the case short-2:4 of quality.py has kept, and the same FOLDER of text.
"""

import copy
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import sparseframe as sf
from harness import NEW_TOKENS, PROMPT, against, decoder, print_machine, print_table
from quality import KEPT, SMOL, perplexity, windows
from sparseframe.evaluation.timing import median_seconds, with_dynamic_int8

SECONDS = 12


def reloaded(model, **settings):
    """The model from its checkpoint, with int8 embeddings, and the megabytes of that."""
    print(sf.compress(model := copy.deepcopy(model), **settings), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        saved = sf.save(sf.quantize(model, "embedding_bag", bits=8).model, folder)
        return sf.load(folder), saved.weight_bytes / 1e6


def print_times(calls, floor):
    columns = []
    for threads in 1, 2:
        torch.set_num_threads(threads)
        seconds = median_seconds(calls, SECONDS)
        baseline = min(own for name, own in seconds.items() if "dense" in name and "int8" in name)
        speeds = {name: baseline / own for name, own in seconds.items()}
        cells = {name: against(s, floor) if name == "sparse int8" else f"{s:.2f}" for name, s in speeds.items()}
        columns += [[f"{1e3 * own:.0f}" for own in seconds.values()], cells.values()]
    print_table(["", "ms, 1 thread", "speed", "ms, 2 threads", "speed"], zip(seconds, *columns, strict=True))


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
    print_times(calls, 1.15)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print_machine()
    with torch.no_grad():
        smollm2(Path(sys.argv[1]))
