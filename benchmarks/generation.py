"""A language model through `generate()`, beside llama.cpp: python benchmarks/generation.py FOLDER GGUF_FOLDER [MODEL]

FOLDER holds the text that docs/benchmarks.md lists. GGUF_FOLDER holds the model as Q8_0.gguf and Q4_0.gguf, and
`import llama_cpp` must give a build for this processor.
"""

import argparse
import ctypes
import functools
import random
import statistics
import time
from pathlib import Path

import llama_cpp
import numpy as np
import torch
from transformers import AutoModelForCausalLM

import sparseframe as sf
from harness import against, print_machine, print_table
from quality import SMOL, perplexity, windows
from sparseframe.model.fast_matmul import FastMatmuls

PROMPT, NEW_TOKENS, ROUNDS = 128, 64, 5
# Each has its arguments for compress, and its floors for the prompt and for decoding over one of llama.cpp's kinds.
CASES = {
    "int8": ({"weights": "int8", "compensate": False}, "Q8_0", (1.2, 1.0)),
    "int8 with int8 inputs": ({"weights": "int8", "activations": "int8"}, "Q8_0", (1.2, 1.0)),
    "int8, 50% of the MLP's inputs skipped": ({"weights": "int8", "compensate": False}, "Q8_0", (1.2, 1.0)),
    "int4": ({"weights": "int4"}, "Q4_0", (1.0, 1.0)),
    "int4 without data": ({"weights": "int4", "compensate": False}, "Q4_0", (1.0, 1.0)),
    "int4 at 2:4": ({"weights": "int4"}, "Q4_0", (1.0, 1.0)),
}
OPTIMIZED = None, "Q4_0", (1.0, 1.25)


class Clock:
    """A streamer, which gets the prompt and then each token."""

    def __init__(self):
        self.times = [time.perf_counter()]

    def put(self, tokens):
        self.times.append(time.perf_counter())

    def end(self):
        pass

    def speeds(self):
        """In tokens a second, for the prompt and for decoding."""
        start, _, first, *rest = self.times
        return PROMPT / (first - start), len(rest) / (rest[-1] - first)


def generate(model, prompt):
    clock = Clock()
    options = {"max_new_tokens": NEW_TOKENS + 1, "eos_token_id": None, "do_sample": False}
    model.generate(prompt, attention_mask=torch.ones_like(prompt), streamer=clock, **options)
    return clock.speeds()


class Peer:
    """It calls llama.cpp's own functions, with no more Python than an argmax between them."""

    def __init__(self, path, threads):
        self.model = llama_cpp.Llama(str(path), n_ctx=512, n_threads=threads, n_threads_batch=threads, verbose=False)

    def step(self, tokens):
        array = (llama_cpp.llama_token * len(tokens))(*tokens)
        assert not llama_cpp.llama_decode(self.model.ctx, llama_cpp.llama_batch_get_one(array, len(tokens)))
        logits = ctypes.cast(llama_cpp.llama_get_logits_ith(self.model.ctx, -1), ctypes.POINTER(ctypes.c_float))
        return int(np.ctypeslib.as_array(logits, (self.model.n_vocab(),)).argmax())

    def generate(self, prompt):
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.model.ctx), False)
        clock = Clock()
        clock.put(tokens := prompt[0].tolist())
        for _ in range(NEW_TOKENS + 1):
            clock.put(tokens := [self.step(tokens)])
        return clock.speeds()


def median_speeds(calls, rounds=ROUNDS):
    """The calls take turns, each after a rest in which the last one's threads stop spinning."""
    found = {name: [] for name in calls}
    order = random.Random(0)
    for _ in range(rounds + 1):
        for name in order.sample(list(calls), len(calls)):
            time.sleep(0.05)
            found[name].append(calls[name]())
    return {name: list(map(statistics.median, zip(*own[1:], strict=True))) for name, own in found.items()}


def cached_perplexity(model, test):
    """Without labels, a window runs as a prompt does."""
    losses = [torch.nn.functional.cross_entropy(model(window).logits[0, :-1], window[0, 1:]) for window in test]
    return float(torch.stack(losses).mean().exp())


def stepwise_perplexity(model, window):
    """Of the tokens after the prompt, fed one at a time as in decoding."""
    cache = model(window[:, :PROMPT]).cache
    logits = [model(token, cache=cache).logits[0] for token in window[:, PROMPT:-1].split(1, 1)]
    return float(torch.nn.functional.cross_entropy(torch.cat(logits), window[0, PROMPT + 1 :]).exp())


def compressed(label, name, data):
    if label not in CASES:
        return sf.load(label)
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    if "2:4" in label:
        sf.prune(model, "2:4", "sparsegpt", data)
    settings = CASES[label][0]
    sf.compress(model, **settings, data=data if settings.get("compensate", True) else None)
    if "skipped" in label:
        sf.sparsify_activations(model, 0.5, data=data[:2], include=["*.gate_proj", "*.up_proj"])
        sf.compress(model)
    return sf.quantize(model).model


@torch.no_grad()
def run(folder, converted, name, labels, count, rounds):
    test = windows(folder / "wikitext2-test.txt", count, name)
    data = windows(folder / "wikitext2-valid.txt", count, name)
    short = test[0][:, : 2 * PROMPT]
    with FastMatmuls():
        dense = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
        rows = [("dense float32", f"{perplexity(dense, test):.2f}", f"{stepwise_perplexity(dense, short):.2f}")]
    del dense
    models = {}
    for label in labels:
        model = models[label] = compressed(label, name, data)
        rows.append((label, f"{cached_perplexity(model, test):.2f}", f"{stepwise_perplexity(model, short):.2f}"))
    print_table(["", "perplexity", "of 127 decoded tokens"], rows)

    prompt = test[0][:, :PROMPT]
    for threads in 1, 2:
        torch.set_num_threads(threads)
        peers = {kind: Peer(converted / f"{kind}.gguf", threads) for kind in ("Q8_0", "Q4_0")}
        calls = {kind: functools.partial(peer.generate, prompt) for kind, peer in peers.items()}
        calls |= {label: functools.partial(generate, model, prompt) for label, model in models.items()}
        speeds = median_speeds(calls, rounds)
        rows = [[kind, *(f"{each:.1f}" for each in speeds[kind]), "", "", ""] for kind in peers]
        for label in models:
            _, kind, floors = CASES.get(label, OPTIMIZED)
            triples = zip(speeds[label], speeds[kind], floors, strict=True)
            ratios = (against(ours / theirs, floor) for ours, theirs, floor in triples)
            rows.append([label, *(f"{each:.1f}" for each in speeds[label]), kind, *ratios])
        print_table([f"threads: {threads}", "prompt, tokens/s", "decoding", "over", "prompt", "decoding"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("converted", type=Path)
    parser.add_argument("model", nargs="?", default=SMOL)
    parser.add_argument("--cases", nargs="+", default=list(CASES), help="Some of them, or checkpoints of the model.")
    parser.add_argument("--windows", type=int, default=16, help="For calibration, and for perplexity.")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    arguments = parser.parse_args()
    print_machine()
    run(arguments.folder, arguments.converted, arguments.model, arguments.cases, arguments.windows, arguments.rounds)
