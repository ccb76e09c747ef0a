"""A small random network for the two pipelines. `python network.py` writes inputs for it."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn


def build():
    features = [nn.Conv2d(3, 32, 3, stride=2), nn.ReLU(), nn.Flatten()]
    return nn.Sequential(*features, nn.Linear(288, 128), nn.GELU(), nn.Linear(128, 10))


if __name__ == "__main__":
    (folder := Path(__file__).parent / "out").mkdir(exist_ok=True)
    images = torch.randn(256, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    save_file({"images": images}, folder / "images.safetensors")
    torch.manual_seed(0)  # as the pipelines do, so that the labels are the dense network's own answers
    save_file({"images": 8 * images, "labels": build()(8 * images).argmax(1)}, folder / "labelled.safetensors")
