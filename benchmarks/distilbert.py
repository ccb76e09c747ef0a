"""A pretrained model end to end: pruned, compressed, saved, then loaded and timed in a new process.

Floors are in brackets. Run it twice: the first run also compiles the kernels, which shows in the first call.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from safetensors import safe_open

import sparseframe as sf
from sparseframe.evaluation.timing import median_seconds, with_onednn
from sparseframe.model import layers

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
FLOORS = {"2:4": {"speed": 1.1, "disk": 54, "memory": 65}, "90%": {"speed": 2.6, "disk": 14, "memory": 20}}


def pretrained():
    return transformers.AutoModelForSequenceClassification.from_pretrained(NAME)


def tokens():
    ids = torch.randint(1000, 30000, (4, 128), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def peak_megabytes():
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1000


def build(pattern, folder):
    """Save the compressed model, and return the pruned layers' percentages of their dense bytes."""
    model = pretrained()
    sf.prune(model, pattern)
    compressed = [layer for layer in sf.compress(model).layers if layer.action == "compressed"]
    sf.save(model, folder)
    with safe_open(Path(folder, "sparseframe.safetensors"), "pt") as file:
        prefixes, keys = tuple(f"{layer.name}." for layer in compressed), file.keys()
        on_disk = sum(file.get_tensor(key).nbytes for key in keys if key.startswith(prefixes))
    dense = sum(4 * model.get_submodule(layer.name).weight.numel() for layer in compressed)
    in_memory = sum(layer.bytes_after for layer in compressed)
    return {"layers": len(compressed), "disk": 100 * on_disk / dense, "memory": 100 * in_memory / dense}


@torch.no_grad()
def measure(pattern, folder):
    """What a new process sees. It has not imported Numba."""
    inputs = tokens()
    transformers.DistilBertForSequenceClassification  # noqa: B018  # imported here, so that it is not counted
    before = peak_megabytes()
    model = sf.load(folder)
    result = {"loading": peak_megabytes() - before}
    result["first"] = seconds(lambda: model(**inputs)) - seconds(lambda: model(**inputs))

    dense = pretrained()
    sf.prune(dense, pattern)
    expected, found = (m.base_model(**inputs).last_hidden_state for m in (dense, model))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    result["error"] = float((found - expected).abs().max())
    for name, layer in model.named_modules():
        if isinstance(layer, sf.SparseLinear) and not torch.equal(
            layer.weight, layers.matrix(dense.get_submodule(name))
        ):
            raise SystemExit(f"{name} is not exact after reloading")
    for threads in 1, 2:
        torch.set_num_threads(threads)
        models = {"loaded": dense, "onednn": with_onednn(dense, lambda m: m(**inputs)), "ours": model}
        result[str(threads)] = median_seconds({k: lambda m=m: m(**inputs) for k, m in models.items()}, 20, 15)
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    transformers.logging.disable_progress_bar()
    if child := parser.parse_args().child:
        print(json.dumps(measure(*child)))
        return
    from harness import against, print_machine, print_table

    print_machine()
    columns = []
    for pattern, floor in FLOORS.items():
        with tempfile.TemporaryDirectory() as folder:
            sizes = build(pattern, folder)
            file_size = Path(folder, "sparseframe.safetensors").stat().st_size
            found = json.loads(subprocess.check_output([sys.executable, __file__, "--child", pattern, folder]))
        column = {"layers compressed": sizes["layers"]}
        for threads in "12":
            times = found[threads]
            column[f"ms as loaded / oneDNN / ours, threads: {threads}"] = " / ".join(
                f"{1e3 * t:.0f}" for t in times.values()
            )
            column[f"speed over the faster, threads: {threads}"] = against(
                min(times["loaded"], times["onednn"]) / times["ours"], floor["speed"]
            )
        columns.append(column | {
            "largest difference in the last hidden state": f"{found['error']:.0e}",
            "pruned layers on disk, % of dense": against(sizes["disk"], floor["disk"], at_most=True),
            "pruned layers in memory, % of dense": against(sizes["memory"], floor["memory"], at_most=True),
            "checkpoint, MB (dense: 268)": f"{file_size / 1e6:.0f}",
            "peak memory added by loading, MB": f"{found['loading']:.0f}",
            "seconds added to the first call": against(found["first"], 2, at_most=True),
        })  # fmt: skip
    print_table(["DistilBERT, 4 x 128 tokens", *FLOORS], [[key, *(c[key] for c in columns)] for key in columns[0]])


if __name__ == "__main__":
    main()
