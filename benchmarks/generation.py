"""A language model through `generate()`, beside llama.cpp: python benchmarks/generation.py FOLDER GGUF_FOLDER [MODEL]

FOLDER holds the text that docs/benchmarks.md lists. GGUF_FOLDER holds the model as Q8_0.gguf and Q4_0.gguf, and
`import llama_cpp` must give a build for this processor.
"""

import argparse
import copy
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

PROMPT, NEW_TOKENS, ROUNDS = 128, 64, 5
SETTINGS = {"int8 weights": {"weights": "int8"}, "int8 weights and inputs": {"weights": "int8", "activations": "int8"}}
FLOORS = 1.2, 1.0  # over Q8_0, for the prompt and for decoding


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


def median_speeds(calls):
    """The calls take turns, each after a rest in which the last one's threads stop spinning."""
    found = {name: [] for name in calls}
    order = random.Random(0)
    for _ in range(ROUNDS + 1):
        for name in order.sample(list(calls), len(calls)):
            time.sleep(0.05)
            found[name].append(calls[name]())
    return {name: list(map(statistics.median, zip(*own[1:], strict=True))) for name, own in found.items()}


def stepwise_perplexity(model, window):
    """Of the tokens after the prompt, fed one at a time as in decoding."""
    cache = model(window[:, :PROMPT]).cache
    logits = [model(token, cache=cache).logits[0] for token in window[:, PROMPT:-1].split(1, 1)]
    return float(torch.nn.functional.cross_entropy(torch.cat(logits), window[0, PROMPT + 1 :]).exp())


@torch.no_grad()
def run(folder, converted, name):
    test = windows(folder / "wikitext2-test.txt", 16, name)
    dense = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    models = {}
    for label, settings in SETTINGS.items():
        sf.compress(model := copy.deepcopy(dense), **settings, data=windows(folder / "wikitext2-valid.txt", 8, name))
        models[label] = sf.quantize(model).model
    short = test[0][:, : 2 * PROMPT]
    rows = [
        (label, f"{perplexity(model, test):.2f}", f"{stepwise_perplexity(model, short):.2f}")
        for label, model in ({"dense float32": dense} | models).items()
    ]
    print_table(["", "perplexity", "of 127 decoded tokens"], rows)

    prompt = test[0][:, :PROMPT]
    for threads in 1, 2:
        torch.set_num_threads(threads)
        peers = {kind: Peer(converted / f"{kind}.gguf", threads) for kind in ("Q8_0", "Q4_0")}
        calls = {kind: functools.partial(peer.generate, prompt) for kind, peer in peers.items()}
        speeds = median_speeds(calls | {label: functools.partial(generate, m, prompt) for label, m in models.items()})
        rows = []
        for label, own in speeds.items():
            ratios = (against(ours / q8, floor) for ours, q8, floor in zip(own, speeds["Q8_0"], FLOORS, strict=True))
            rows.append([label, *(f"{each:.0f}" for each in own), *(ratios if label in models else ["", ""])])
        print_table([f"threads: {threads}", "prompt, tokens/s", "decoding", "prompt over Q8_0", "decoding"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("converted", type=Path)
    parser.add_argument("model", nargs="?", default=SMOL)
    arguments = parser.parse_args()
    print_machine()
    run(arguments.folder, arguments.converted, arguments.model)
