"""Runs a task through a pipeline."""

import copy
import json

import sparseframe as sf


def measured(model, evaluation, tokenizer=None, *, data=None, gate=None, **keys):
    """The report of pruning a copy, and its qualities by name."""
    pipeline = sf.Pipeline([sf.Prune(0.3, "magnitude" if data is None else "wanda")], gate=gate, **keys)
    report = pipeline.run(copy.deepcopy(model), data, evaluation=evaluation, tokenizer=tokenizer)
    return report, {quality.metric: quality for quality in report.quality}


def values(quality):
    return quality.before, quality.after


def jsonl(path, rows):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path
