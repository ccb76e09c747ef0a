"""Small convolutional networks of the usual kinds, with random weights."""

import torch
import transformers as hf
from torch import nn


def with_statistics(model):
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            for tensor in module.running_mean, module.bias:
                tensor.data.normal_(0, 0.3)
            for tensor in module.running_var, module.weight:
                tensor.data.uniform_(0.5, 1.5)
    return model.eval()


def unit(inputs, outputs, size=3, **settings):
    convolution = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False, **settings)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


def resnet(**settings):
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[32, 64], depths=[2, 2], **settings)
    return hf.ResNetForImageClassification(config)


def mobilenet():
    return hf.MobileNetV2ForImageClassification(hf.MobileNetV2Config(depth_multiplier=0.1, initializer_range=0.2))


def regnet():
    return hf.RegNetForImageClassification(hf.RegNetConfig(hidden_sizes=[16, 32], depths=[1, 1], groups_width=8))


def convnext():
    return hf.ConvNextForImageClassification(hf.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 2]))


class UNet(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.down = nn.ModuleList([unit(3, width), unit(width, 2 * width)])
        self.up = nn.ConvTranspose2d(2 * width, width, 2, 2)
        self.mix = unit(2 * width, width)
        self.out = nn.Conv2d(width, 2, 1)

    def forward(self, x):
        skipped = self.down[0](x)
        low = self.down[1](nn.functional.max_pool2d(skipped, 2))
        return self.out(self.mix(torch.cat([skipped, self.up(low)], 1)))


class Detector(nn.Module):
    """A pyramid of two levels under one head. A picture's count of boxes goes by their scores."""

    def __init__(self, width=8):
        super().__init__()
        self.levels = nn.ModuleList([unit(3, width, stride=2), unit(width, 2 * width, stride=2)])
        self.sides = nn.ModuleList(nn.Conv2d(inputs, width, 1) for inputs in (width, 2 * width))
        self.tower = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, 5, 1))

    def forward(self, x):
        fine = self.levels[0](x)
        coarse = self.sides[1](self.levels[1](fine))
        fine = self.sides[0](fine) + nn.functional.interpolate(coarse, scale_factor=2)
        found = torch.cat([self.tower(level).flatten(2).mT for level in (fine, coarse)], 1)
        kept = [own[: int((own[:, 4] > own[:, 4].mean()).sum())] for own in found]
        return [{"boxes": own[:, :4], "scores": own[:, 4], "labels": own[:, :4].argmax(1)} for own in kept]
