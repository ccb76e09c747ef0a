"""What each pattern costs in quality, and what fusing adds to that: python benchmarks/patterns.py FOLDER [CASE ...]

FOLDER is that of quality.py. The models are pruned by admm, compressed to int8 weights and inputs with 8-bit
embeddings, saved and loaded. fused.py has their speeds.
"""

import copy
import sys
import tempfile
from pathlib import Path

import torch
import transformers

import families
import sparseframe as sf
from harness import against, print_machine, print_table

PATTERNS = [None, "2:4", "50% 1x4", "75% 1x4", "80%"]
MOST_MOVED = {families.classifier: 0.3, families.embedder: 0.1}  # points, by fusing


def row(family, model, most_moved):
    sf.compress(model, weights="int8", activations="int8", data=family.calibration)
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        saved = sf.save(sf.quantize(model, "embedding_bag", bits=8).model, folder)
        fused, by_layers = (family.score(family.outputs(sf.load(folder, fuse=fuse)), None) for fuse in (True, False))
    moved = against(abs(fused - by_layers), most_moved, at_most=True)
    return f"{fused:.2f}", f"{by_layers:.2f}", moved, f"{saved.weight_bytes / 1e6:.0f}"


def measure(folder, build):
    family = build(folder)
    print(f"dense {family.metric}: {family.score(families.outputs(family, family.model), None):.2f}")
    rows = []
    for pattern in PATTERNS:
        model = copy.deepcopy(family.model)
        if pattern is not None:
            sf.prune(model, pattern, "admm", family.calibration)
        rows.append([pattern or "unpruned", *row(family, model, MOST_MOVED[build])])
        print(" ", *rows[-1], flush=True)
    print_table(["pattern", "fused", "on the layers", "moved by", "MB"], rows)


CASES = {"distilbert": families.classifier, "minilm": families.embedder}

if __name__ == "__main__":
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(CASES):
        sys.exit(f"{__doc__}\nThe cases are {', '.join(CASES)}.")
    transformers.logging.disable_progress_bar()
    print_machine()
    for case in sys.argv[2:] or CASES:
        measure(Path(sys.argv[1]), CASES[case])
