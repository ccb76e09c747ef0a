"""What `shrink` and Torch-Pruning can cut, when each is told to halve all that it can: python benchmarks/channels.py

It needs `pip install timm torch-pruning`. The weights are random, and only the structure is compared.
"""

import copy
import sys
from pathlib import Path

import timm
import torch
import torch_pruning
import torchvision
import transformers as hf
from torch import nn

import sparseframe as sf
from harness import print_table
from sparseframe.model.batch import tensors_in

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from convolutional_models import UNet, with_statistics


class RetinaNet(nn.Module):
    """torchvision's, without the selection of boxes, which has no weights."""

    def __init__(self):
        super().__init__()
        self.net = torchvision.models.detection.retinanet_resnet50_fpn(weights_backbone=None, num_classes=4)

    def forward(self, x):
        return self.net.head(list(self.net.backbone(x).values()))


# Each with the names of its last layers, which Torch-Pruning must be told about.
MODELS = {
    "ResNet-50": (lambda: hf.ResNetForImageClassification(hf.ResNetConfig()), ["classifier.1"]),
    "timm's ResNet-18": (lambda: timm.create_model("resnet18"), ["fc"]),
    "MobileNetV2": (lambda: timm.create_model("mobilenetv2_100"), ["classifier"]),
    "MobileNetV3": (lambda: timm.create_model("mobilenetv3_small_100"), ["classifier"]),
    "DenseNet-121": (torchvision.models.densenet121, ["classifier"]),
    "ConvNeXt": (lambda: timm.create_model("convnext_atto"), ["head.fc"]),
    "U-Net": (lambda: UNet(32), ["out"]),
    "RetinaNet": (RetinaNet, ["net.head.classification_head.cls_logits", "net.head.regression_head.bbox_reg"]),
}


def by_shrink(model, x, last):
    sf.shrink(model, {"*": 0.5}, [x], method="activation", batches=1)


def by_torch_pruning(model, x, last):
    torch_pruning.pruner.BasePruner(
        model,
        x,
        torch_pruning.importance.GroupMagnitudeImportance(),
        pruning_ratio=0.5,
        ignored_layers=list(map(model.get_submodule, last)),
        output_transform=lambda output: list(tensors_in(output)),
    ).step()


def outcome(cut, dense, x, last):
    model = copy.deepcopy(dense)
    try:
        cut(model, x, last)
        shapes = [[each.shape for each in tensors_in(own(x))] for own in (model, dense)]
    except Exception as error:
        return f"fails: {type(error).__name__}"
    before, after = (sum(map(torch.numel, own.parameters())) for own in (dense, model))
    return f"{after / before:.0%}" if shapes[0] == shapes[1] else "changes the output's shape"


if __name__ == "__main__":
    rows = []
    for name, (build, last) in MODELS.items():
        dense, x = with_statistics(build()), torch.randn(2, 3, 64, 64)
        rows.append([name, *(outcome(cut, dense, x, last) for cut in (by_shrink, by_torch_pruning))])
    print_table(["parameters left", "shrink", "Torch-Pruning"], rows)
