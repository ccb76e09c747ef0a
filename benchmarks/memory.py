"""Peak memory on a random bfloat16 Llama of 1.5 billion weights: python benchmarks/memory.py FOLDER WORK [PATTERN]

FOLDER holds the text that docs/benchmarks.md lists, and WORK gets the model and its checkpoint. Each case has a
process of its own. It needs Linux, and 12 GB in WORK and TMPDIR together.
"""

import argparse
import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import transformers as hf

import sparseframe as sf
from harness import print_machine, print_table
from quality import SMOL

SHAPE = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
PIPELINE = """
[model]
name = "dense"
dtype = "auto"

[data]
calibration = "{folder}/wikitext2-valid.txt"
evaluation = "{folder}/wikitext2-test.txt"
calibration_limit = 4
evaluation_limit = 2

[[steps]]
kind = "prune"
pattern = {pattern}
method = "wanda"

[[steps]]
kind = "compress"
weights = "int8"
compensate = {compensate}

[output]
path = "checkpoint"
"""


def memory(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measured(work):
    """The bytes before, the peak, and the seconds."""
    Path("/proc/self/clear_refs").write_text("5")
    before, start = memory("VmRSS"), time.monotonic()
    work()
    return before, memory("VmHWM"), time.monotonic() - start


def make(work):
    config = hf.LlamaConfig(**SHAPE, num_hidden_layers=20, vocab_size=128_256, tie_word_embeddings=True)
    hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(work / "dense")
    hf.AutoTokenizer.from_pretrained(SMOL).save_pretrained(work / "dense")


def pipeline(work):
    return measured(sf.Pipeline.from_toml(work / "pipeline.toml").run)


def load(work):
    assert sf.load and hf.LlamaForCausalLM  # so that they are imported
    return measured(lambda: sf.load(work / "checkpoint"))


def save(work):
    model = sf.load(work / "checkpoint", mmap=False)
    return measured(lambda: sf.save(model, work / "again"))


def apart(case, work):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(case, work).result()


def run(folder, work, pattern, nearest):
    if not (work / "dense").exists():
        apart(make, work)
    text = PIPELINE.format(folder=folder.absolute(), pattern=f'"{pattern}"', compensate=str(not nearest).lower())
    (work / "pipeline.toml").write_text(text)
    rows = []
    for case in pipeline, load, save:
        before, peak, seconds = apart(case, work)
        rows.append([case.__name__, *(f"{each / 1e9:.2f}" for each in (peak, peak - before)), f"{seconds:.0f}"])
    print_table(["", "peak, GB", "over the start", "seconds"], rows)
    print(f"The checkpoint has {(work / 'checkpoint/sparseframe.safetensors').stat().st_size / 1e9:.2f} GB.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("pattern", nargs="?", default="2:4")
    parser.add_argument("--nearest", action="store_true", help="Round without compensation.")
    arguments = parser.parse_args()
    print_machine()
    run(arguments.folder, arguments.work, arguments.pattern, arguments.nearest)
