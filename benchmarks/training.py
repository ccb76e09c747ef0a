"""What keep_masks adds to a training step of DistilBERT at 2:4: forward, backward and AdamW."""

import statistics
import time

import torch
from transformers import AutoModelForSequenceClassification

import sparseframe as sf
from harness import against, print_machine, print_table

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SHAPE = 4, 128
STEPS = 12


def measure(fused):
    """The median seconds of a step without the hooks, and of the hooks, which two more hooks on each side time."""
    model = AutoModelForSequenceClassification.from_pretrained(NAME).train()
    sf.prune(model, "2:4")
    optimizer, marks = torch.optim.AdamW(model.parameters(), 1e-5, fused=fused), []

    def add_marks():
        optimizer.register_step_pre_hook(lambda *_: marks.append(time.perf_counter()))
        optimizer.register_step_post_hook(lambda *_: marks.append(time.perf_counter()))

    add_marks()
    sf.keep_masks(model, optimizer)
    add_marks()
    plain, added = [], []
    for _ in range(2 + STEPS):
        batch = {"input_ids": torch.randint(1000, 20000, SHAPE), "labels": torch.randint(2, SHAPE[:1])}
        marks[:] = [time.perf_counter()]
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
        added.append(marks[2] - marks[1] + marks[4] - marks[3])
        plain.append(time.perf_counter() - marks[0] - added[-1])
    assert sf.check_masks(model)
    return statistics.median(plain[2:]), statistics.median(added[2:])


def main():
    torch.manual_seed(0)
    print_machine()
    table = []
    for threads in 1, 2:
        torch.set_num_threads(threads)
        for name, fused in ("AdamW", None), ("fused AdamW", True):
            plain, added = measure(fused)
            share = against(100 * added / plain, 5, at_most=True)
            table.append([name, threads, f"{plain * 1e3:.0f}", f"{added * 1e3:.0f}", share])
    print_table([f"{SHAPE[0]} x {SHAPE[1]} tokens", "threads", "ms of a step", "ms added", "% added"], table)


if __name__ == "__main__":
    main()
