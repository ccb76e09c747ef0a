"""How near ONNX Runtime comes to the model that was exported, on real sentences.

python benchmarks/onnx_export.py FOLDER

FOLDER holds sst2-train.tsv and sst2-dev.tsv.
"""

import copy
import sys
import tempfile
from pathlib import Path

import onnxruntime
import torch
import transformers
from sentence_transformers import SentenceTransformer

import sparseframe as sf
from harness import print_machine, print_table
from quality import DISTILBERT
from sparseframe.layers.fused.fusing import unfuse

CALIBRATION, EVALUATION = 128, 128
PRECISIONS = {
    "float32": {"layout": "nm"},
    "int8 weights": {"weights": "int8"},
    "int8 weights and inputs": {"weights": "int8", "activations": "int8"},
}


def sentences(path, count):
    return [line.partition("\t")[0] for line in path.read_text().splitlines()[1 : count + 1]]


def classifier():
    """The model, a function from texts to its inputs, and one from those to its outputs."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILBERT)
    return (
        transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT),
        lambda texts: dict(tokenizer(texts, padding=True, return_tensors="pt")),
        lambda model, inputs: model(**inputs).logits,
    )


def embedder():
    dense = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    return dense, lambda texts: dict(dense.preprocess(texts)), lambda model, x: model(dict(x))["sentence_embedding"]


def in_runtime(folder, inputs):
    session = onnxruntime.InferenceSession(f"{folder}/model.onnx")
    return torch.from_numpy(
        session.run(None, {each.name: inputs[each.name].numpy() for each in session.get_inputs()})[0]
    )


def error(found, expected):
    return f"{float((found - expected).norm() / expected.norm()):.4%}"


@torch.no_grad()
def main(folder):
    onnxruntime.disable_telemetry_events()
    print_machine()
    rows = []
    for name, build in ("DistilBERT", classifier), ("MiniLM", embedder):
        pruned, prepare, call = build()
        data = [prepare(sentences(folder / "sst2-train.tsv", CALIBRATION))]
        inputs = prepare(sentences(folder / "sst2-dev.tsv", EVALUATION))
        sf.prune(pruned, "2:4", method="admm", data=data)
        for precision, settings in PRECISIONS.items():
            model = copy.deepcopy(pruned)
            sf.compress(model, **settings, data=data if "activations" in settings else None)
            if "weights" in settings:
                sf.quantize(model, "embedding_bag", bits=8)
            with tempfile.TemporaryDirectory() as scratch:
                size = sf.export(model, scratch, format="onnx").weight_bytes
                theirs = in_runtime(scratch, inputs)
            ours = call(model, inputs)
            unfuse(model)
            rows.append([name, precision, f"{size / 1e6:.0f}", error(theirs, ours), error(call(model, inputs), ours)])
    print_table(["Model", "Precision", "MB", "ONNX Runtime", "Our own layers, unfused"], rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
