"""The check of benchmarks/quality.py that no calibrated pruner loses to magnitude, on one model of each family."""

import copy
import csv
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import transformers as hf
from PIL import Image
from scipy.stats import spearmanr

import sparseframe as sf
from harness import print_table
from sparseframe.model.fast_matmul import FastMatmuls

METHODS = "magnitude", "wanda", "sparsegpt", "admm"
IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


class Family(NamedTuple):
    """`outputs(model)` gives a row for each evaluation example, and `score` those and the dense rows a figure."""

    model: torch.nn.Module
    calibration: list
    outputs: Callable
    metric: str
    score: Callable


def table(path, delimiter):
    with path.open(newline="", encoding="utf-8") as file:
        quoting = csv.QUOTE_NONE if delimiter == "\t" else csv.QUOTE_MINIMAL
        return list(csv.reader(file, delimiter=delimiter, quoting=quoting))[1:]


def tokenized(name, texts):
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    return [tokenizer(texts[k : k + 16], padding=True, return_tensors="pt") for k in range(0, len(texts), 16)]


def pictures(paths, mean, deviation):
    pixels = np.stack([np.asarray(Image.open(path).convert("RGB").resize((224, 224))) for path in paths])
    normal = (torch.tensor(pixels) / 255 - torch.tensor(mean)) / torch.tensor(deviation)
    return list(normal.movedim(-1, 1).contiguous().split(8))


def percent(hits):
    return 100 * float(hits.float().mean())


def vision(folder, name, scaling, *, classifies=True):
    """Calibrated on 32 pictures."""
    rows = table(folder / "images/evaluation.tsv", "\t")
    calibration = pictures(sorted((folder / "images/calibration").iterdir())[::18][:32], *scaling)
    test = pictures([folder / "images" / path for path, _ in rows], *scaling)
    labels = torch.tensor([int(label) for _, label in rows])
    if classifies:
        return Family(
            hf.AutoModelForImageClassification.from_pretrained(name),
            calibration,
            lambda model: torch.cat([model(batch).logits for batch in test]),
            "top-1",
            lambda found, dense: percent(found.argmax(-1) == labels),
        )
    return Family(
        hf.AutoModel.from_pretrained(name),
        calibration,
        lambda model: torch.cat([model(batch).pooler_output for batch in test[:16]]),
        "cosine to dense x 100",
        lambda found, dense: percent(torch.cosine_similarity(found, dense)),
    )


def classifier(folder, name="distilbert/distilbert-base-uncased-finetuned-sst-2-english"):
    train, dev = (table(folder / f"sst2-{part}.tsv", "\t") for part in ("train", "dev"))
    test, labels = tokenized(name, [text for text, _ in dev]), torch.tensor([int(label) for _, label in dev])
    return Family(
        hf.AutoModelForSequenceClassification.from_pretrained(name),
        tokenized(name, [text for text, _ in train[:512]]),
        lambda model: torch.cat([model(**batch).logits for batch in test]),
        "SST-2 accuracy",
        lambda found, dense: percent(found.argmax(-1) == labels),
    )


def embedder(folder, name="sentence-transformers/all-MiniLM-L6-v2"):
    train, dev = (table(folder / f"stsb-{part}.csv", ",") for part in ("train", "dev"))
    test = tokenized(name, [text for row in dev for text in row[:2]])

    def pooled(model):
        return torch.cat([(model(**batch)[0] * batch["attention_mask"][..., None]).sum(1) for batch in test])

    def spearman(found, dense):
        return 100 * spearmanr(torch.cosine_similarity(found[::2], found[1::2]), [float(row[2]) for row in dev])[0]

    calibration = tokenized(name, [row[0] for row in train[:: len(train) // 512][:512]])
    return Family(hf.AutoModel.from_pretrained(name), calibration, pooled, "STS-B Spearman", spearman)


def decoder(folder, name="distilbert/distilgpt2"):
    tokenizer = hf.AutoTokenizer.from_pretrained(name)

    def windows(part, count):
        text = (folder / f"wikitext2-{part}.txt").read_text()[: 8 * 512 * count]
        return list(torch.tensor(tokenizer.encode(text, verbose=False)[: 512 * count]).view(-1, 1, 512))

    test = windows("test", 16)
    return Family(
        hf.AutoModelForCausalLM.from_pretrained(name, dtype="float32"),
        windows("valid", 32),
        lambda model: torch.stack([model(window, labels=window).loss for window in test]),
        "perplexity",
        lambda found, dense: float(found.mean().exp()),
    )


def translator(folder, name="google/flan-t5-small"):
    """The fraction of the tokens of the dense model's translations that each model predicts."""
    train, dev = (table(folder / f"stsb-{part}.csv", ",") for part in ("train", "dev"))
    calibration, test = (
        tokenized(name, [f"translate English to German: {row[0]}" for row in rows[:: len(rows) // 256][:256]])
        for rows in (train, dev)
    )
    dense = hf.AutoModelForSeq2SeqLM.from_pretrained(name)
    written = [dense.generate(**batch, max_new_tokens=48) for batch in test]

    def predicted(model):
        scores = [model(**b, decoder_input_ids=own[:, :-1]).logits for b, own in zip(test, written, strict=True)]
        return torch.cat([s.argmax(-1)[own[:, 1:] != 0] for s, own in zip(scores, written, strict=True)])

    return Family(dense, calibration, predicted, "tokens as dense", lambda found, dense: percent(found == dense))


FAMILIES = {
    "ViT-base": lambda folder: vision(folder, "google/vit-base-patch16-224", (0.5, 0.5)),
    "DINOv2-small": lambda folder: vision(folder, "facebook/dinov2-small", IMAGENET, classifies=False),
    "ResNet-50": lambda folder: vision(folder, "microsoft/resnet-50", IMAGENET),
    "DistilBERT": classifier,
    "all-MiniLM-L6-v2": embedder,
    "distilgpt2": decoder,
    "flan-t5-small": translator,
}
PATTERNS = {"DINOv2-small": "30%", "ResNet-50": "50%"}  # 2:4 leaves these at chance, unless the weights are refitted


def outputs(family, model):
    with torch.no_grad(), FastMatmuls():
        return family.outputs(model)


def check(folder):
    """Print a table, and fail if a calibrated pruner does worse than magnitude."""
    rows, losers = [], []
    for name, build in FAMILIES.items():
        family, pattern = build(folder), PATTERNS.get(name, "2:4")
        dense, scores = outputs(family, family.model), {}
        for method in METHODS:
            sf.prune(model := copy.deepcopy(family.model), pattern, method, family.calibration)
            scores[method] = family.score(outputs(family, model), dense)
        sign = -1 if family.metric == "perplexity" else 1
        losers += [f"{method} on {name}" for method in METHODS if sign * scores[method] < sign * scores["magnitude"]]
        figures = family.score(dense, dense), *scores.values()
        rows.append([name, family.metric, pattern, *(f"{figure:.1f}" for figure in figures)])
        print(" ", *rows[-1], flush=True)
    print_table(["Model", "Measure", "Pattern", "dense", *METHODS], rows)
    if losers:
        raise SystemExit(f"Worse than magnitude: {', '.join(losers)}")
