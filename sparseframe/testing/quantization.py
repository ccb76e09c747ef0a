"""The check of quantization rewrites."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from sparseframe.compression.quantize import quantize
from sparseframe.host.registry import default_registry
from sparseframe.host.specs import QuantizationRewrite
from sparseframe.layers.quantized import Origin, quantized_weights
from sparseframe.model.batch import Batch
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


def check_quantization_rewrite(
    name: str, build: Callable[[], nn.Module], batch: Any, *, options: Mapping[str, Any] | None = None
) -> None:
    """Check that at each width a model shrinks, computes with what `dequantize` gives, and is saved and loaded.

    >>> check_quantization_rewrite("embedding_bag", lambda: nn.EmbeddingBag(50, 32), torch.arange(6).view(2, 3))

    :param name: That of a `QuantizationRewrite`.
    :param build: Makes a small model with weights of the rewrite's kind.
    :param batch: An input for that model.
    :param options: The rewrite's options.
    :raises PluginError: At the first broken promise.
    """
    spec = default_registry().get(QuantizationRewrite, name)
    with Cases(spec) as case, torch.no_grad():
        for bits in spec.bits:
            with case(f"{bits} bits"):
                _check_model(Origin.of(name, bits, options), build, Batch.of(batch))


def _check_model(origin: Origin, build: Callable[[], nn.Module], batch: Batch) -> None:
    dense = build().eval()
    rewrite = origin.make()
    trial = copy.deepcopy(dense)
    chosen = [keys for keys, obstacle in rewrite.find(trial).items() if obstacle is None]
    expect(chosen, "find must offer a weight of the model that build makes")
    list(rewrite.quantize(trial, chosen, functools.partial(batch.run, trial)))
    before = dense.state_dict()
    expect(same_tensors(before, trial.state_dict()), "find and quantize must not change the model")

    report = quantize(trial, origin.rewrite, origin.bits, data=[batch], options=origin.options)
    model = report.model
    weights = quantized_weights(model)
    expect(weights.keys() == {key for keys in chosen for key in keys}, "install must put each weight at NAME_quantized")
    expect(report.bytes_after < report.bytes_before, "the model must become smaller")
    for key, weight in weights.items():
        # Rounding Gaussian values to b bits errs by about 1.5 / 2^b of their norm. Options may lose more on purpose.
        tolerance = 1 if origin.options != Origin.of(origin.rewrite, origin.bits, None).options else 4 / 2**origin.bits
        floats = weight.dequantize()
        expect_close(floats, before[key], f"dequantize must be close to {key}", tolerance)
        expect(floats.dtype == before[key].dtype, f"dequantize must give the dtype of {key}")
        before[key].copy_(floats)
        for about, tensors in damaged(weight.state_dict()).items():
            restore = functools.partial(rewrite.restore, weight.shape, weight.dtype, tensors)
            expect_refusal(restore, f"restore must raise TensorError if {about}")
    y = scores(model, batch)
    expect_close(y, scores(dense, batch), "the model must compute with the dequantized weights", 0.02)
    expect_close(scores(copy.deepcopy(model), batch), y, "a copy of the model must compute the same")
    expect_close(scores(reloaded(model, lambda: build().eval()), batch), y, "a saved model must load as it was")
