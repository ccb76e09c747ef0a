"""Each task on a real model: its metrics before and after 2:4 by admm and int8, without recovery.

python benchmarks/tasks.py FOLDER [NAME ...]

FOLDER holds the evaluation sets that docs/benchmarks.md lists. Speech needs espeak-ng, which reads out the examples.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import tomli_w

import sparseframe as sf
from harness import print_machine

EXAMPLES = Path(__file__).parent.parent / "examples"
RECORDINGS = 48
STEPS = [
    {"kind": "prune", "pattern": "2:4", "method": "admm"},
    {"kind": "compress", "weights": "int8", "activations": "int8"},
]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GERMAN = {"task": "text_to_text", "task_options": {"prefix": "translate English to German: "}}


def cases(folder, scratch):
    """By name: the model, its calibration and evaluation data, and other keys of [data]."""
    pictures = folder / "images/calibration", folder / "images/evaluation.tsv", {"calibration_limit": 64}
    speech = scratch / "calibration", scratch / "evaluation", {}
    text = folder / "sst2-train.tsv"
    return {
        "sst2": ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", text, folder / "sst2-dev.tsv", {}),
        "stsb": (MINILM, folder / "stsb-train.csv", folder / "stsb-dev.csv", {}),
        "retrieval": (MINILM, folder / "stsb-train.csv", EXAMPLES / "search.jsonl", {}),
        "reranking": ("cross-encoder/ms-marco-MiniLM-L6-v2", folder / "stsb-train.csv", EXAMPLES / "search.jsonl", {}),
        "ner": ("dslim/bert-base-NER", folder / "ner-train.iob2", folder / "ner-dev.iob2", {}),
        "squad": (
            "distilbert/distilbert-base-cased-distilled-squad",
            folder / "stsb-train.csv",
            EXAMPLES / "questions.json",
            {},
        ),
        "vit": ("google/vit-base-patch16-224", *pictures),
        "resnet": ("microsoft/resnet-50", *pictures),
        "timm": ("timm/resnet18.a1_in1k", *pictures),
        "whisper": ("openai/whisper-tiny", *speech),
        "wav2vec2": ("facebook/wav2vec2-base-960h", *speech),
        "t5": ("google/flan-t5-small", EXAMPLES / "opinions.txt", EXAMPLES / "translations.tsv", GERMAN),
    }


def record(scratch):
    sentences = (EXAMPLES / "opinions.txt").read_text().splitlines()
    for name, own in ("calibration", sentences[:RECORDINGS]), ("evaluation", sentences[-RECORDINGS:]):
        (scratch / name).mkdir(exist_ok=True)
        for number, sentence in enumerate(own):
            text = scratch / name / f"{number}.txt"
            text.write_text(sentence)
            subprocess.run(
                ["espeak-ng", "-v", "en-us", "-s", "150", "-f", text, "-w", text.with_suffix(".wav")], check=True
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        known = cases(arguments.folder.absolute(), scratch)
        for case in arguments.names or known:
            model, calibration, evaluation, keys = known[case]
            if calibration.is_relative_to(scratch):
                record(scratch)
            data = {"calibration": str(calibration), "evaluation": str(evaluation), **keys}
            steps = STEPS[:1] if case in ("resnet", "timm") else STEPS  # convolutions have no compressed layer
            table = {"seed": 0, "model": {"name": model}, "data": data, "steps": steps, "measure": {"latency": False}}
            (scratch / "pipeline.toml").write_text(tomli_w.dumps(table))
            report = sf.Pipeline.from_toml(scratch / "pipeline.toml").run()
            print(f"\n{model}: {report.task}", *report.notes, sep="\n  ")
            for quality in report.quality:
                interval = "{:.2f} to {:.2f}".format(*quality.interval) if quality.interval else "none"
                values = f"{100 * quality.before:.2f} -> {100 * quality.after:.2f}"
                print(
                    f"  {quality.metric}: {values}, loss {quality.loss:.2f} ({interval}), n = {quality.count}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
