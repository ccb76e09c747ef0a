"""The check of layer formats."""

import copy
import functools
import json
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import attrs
import torch
from safetensors.torch import load_file
from torch import nn

from sparseframe.checkpoint.exporting import export
from sparseframe.checkpoint.manifest import EXPORT_WEIGHTS
from sparseframe.compression.compress import compress
from sparseframe.host.registry import default_registry
from sparseframe.host.specs import LayerFormat
from sparseframe.model.compressed import CompressedLayer, densified
from sparseframe.model.reports import skip_reasons
from sparseframe.testing.cases import (
    Cases,
    damaged,
    expect,
    expect_close,
    expect_refusal,
    reloaded,
    same_tensors,
    scores,
)


def check_layer_format(
    name: str, build: Callable[[], nn.Module], batch: Any, *, options: Mapping[str, Any] | None = None
) -> None:
    """Check that a format's layers compute with the weight that they stand for, and are saved, loaded and exported.

    >>> check_layer_format("low_precision", lambda: nn.Sequential(nn.Linear(32, 16)), torch.randn(4, 32))

    :param name: That of a `LayerFormat`.
    :param build: Makes a small model with a layer that the format takes.
    :param batch: An input for that model.
    :param options: Those of the format.
    :raises PluginError: At the first broken promise.
    """
    with Cases(default_registry().get(LayerFormat, name)) as case, case("the model"), torch.no_grad():
        model = build().eval()
        originals = dict(model.named_parameters())
        before = copy.deepcopy(originals)
        report = compress(model, format=name, options=options)
        expect(same_tensors(originals, before), "build must not change the dense layer")
        made = {path: layer for path, layer in model.named_modules() if isinstance(layer, CompressedLayer)}
        expect(made, f"build must take a layer of the model: {skip_reasons(report.layers)}")

        y = scores(model, batch)
        tolerance = 0.05 if any(layer.dense_loses for layer in made.values()) else 1e-4
        expect_close(y, scores(densified(model), batch), "it must compute what its dense weight does", tolerance)
        expect_close(scores(copy.deepcopy(model), batch), y, "a copy of the model must compute the same")
        expect_close(scores(reloaded(model, lambda: build().eval()), batch), y, "a saved model must load as it was")
        with tempfile.TemporaryDirectory() as folder:
            export(model, folder)
            exported = load_file(Path(folder, EXPORT_WEIGHTS))
        expect(exported.keys() <= build().state_dict().keys(), "an export must have the dense model's keys")
        for layer in made.values():
            _check_layer(layer)


def _check_layer(layer: CompressedLayer) -> None:
    expect(isinstance(layer.describe(), str) and layer.describe(), "describe must return a few words")
    stored = layer._stored()[1]
    stored = attrs.evolve(stored, settings=json.loads(json.dumps(stored.settings)))
    dense: Any = layer.to_dense()
    expect_close(layer.decode(stored), dense.weight, "decode must give the weight of to_dense")
    for about, tensors in damaged(stored.tensors).items():
        broken = attrs.evolve(stored, tensors=tensors)
        expect_refusal(functools.partial(layer.decode, broken), f"decode must raise TensorError if {about}")
        expect_refusal(functools.partial(layer.restore, dense, broken), f"restore must raise TensorError if {about}")
