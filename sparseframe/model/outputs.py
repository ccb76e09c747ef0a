"""What a model has computed in one call, as opposed to what it was given and hands back."""

from collections.abc import Collection, Mapping
from contextlib import nullcontext
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from sparseframe.errors import ConfigError
from sparseframe.model import embedders, huggingface, layers, paging
from sparseframe.model.batch import Batch, tensors_in
from sparseframe.model.fast_matmul import FastMatmuls


@attrs.frozen(kw_only=True, eq=False)
class Outputs:
    """`scores` is the main tensor, and `others` the remaining results.

    `ranks` says that the last axis of the scores may rank predictions, and `are_logits` that the output says so itself.
    """

    scores: Tensor
    others: tuple[Tensor, ...]
    ranks: bool
    are_logits: bool


def outputs_of(output: Any, model: nn.Module, batch: Batch) -> Outputs:
    """From what the model returned for that batch. Raises `ConfigError` if it computed no tensor."""
    named = output if isinstance(output, Mapping) else {}
    is_known = huggingface.is_output(output) or huggingface.is_model(model) or embedders.is_model(model)
    if "start_logits" in named:
        scores = torch.stack([named["start_logits"], named["end_logits"]]).float()
        return Outputs(scores=scores, others=(), ranks=True, are_logits=True)

    keys = "logits", *(embedders.RESULTS if embedders.is_model(model) else embedders.RESULTS[:1])
    key = next((key for key in keys if isinstance(named.get(key), Tensor)), None)
    main = _computed(output, batch)[0] if key is None else named[key]
    if is_known:  # the rest are states on the way, but for a detector's boxes and masks
        others = list(tensors_in([value for name, value in named.items() if name.startswith("pred_")]))
    else:
        others = _computed(output, batch)
    may_rank = key in ("logits", "scores") or (key is None and not is_known and main.is_floating_point())
    ranks = may_rank and main.dim() >= (1 if key == "logits" else 2) and main.shape[-1] > 1
    return Outputs(
        scores=torch.atleast_2d(main).float(),
        others=tuple(other.float() for other in others if other is not main),
        ranks=ranks,
        are_logits=ranks and key == "logits",
    )


def require_dependence(model: nn.Module, batch: Batch, parameters: Collection[Tensor]) -> None:
    """Raise `ConfigError` if the scores stay the same with other values in these parameters: no damage would show."""
    if not any(parameter.is_floating_point() and parameter.dim() >= 2 for parameter in parameters):
        return
    spoilt, copies = layers.detached_copy(model)
    for module in spoilt.modules():
        module._buffers.update({name: b.clone() for name, b in module._buffers.items() if b is not None})
    for parameter in parameters:
        if parameter.is_floating_point() and parameter.layout == torch.strided:
            copies[id(parameter)].data = parameter.new_full((), 0.37).expand(parameter.shape)
    with FastMatmuls() if paging.holds_paged(model) else nullcontext():  # torch would fill in a whole spoilt weight
        expected = outputs_of(batch.run(model), model, batch).scores
        try:
            found = outputs_of(batch.run(spoilt), spoilt, batch).scores
        except Exception:  # the values made a difference
            return
    if torch.equal(found, expected):
        raise ConfigError(
            "the model's main output does not depend on the weights, so it could not show any damage; "
            'return the scores first, or under the key "logits"'
        )


def _computed(output: Any, batch: Batch) -> list[Tensor]:
    """The float tensors that are no input. Scalars, such as a loss, and integers count only if there are none."""
    returned = list(tensors_in(output))
    if not returned:
        raise ConfigError(f"the model returns {type(output).__name__}, with no tensor to compare")
    given = [] if isinstance(output, Tensor) else batch.tensors  # a layer may compute the identity
    computed = [tensor for tensor in returned if not any(_is_echo(tensor, other) for other in given)]
    if not computed:
        raise ConfigError("the model returns only what it was given, so its output could not show any damage")
    computed = [torch.view_as_real(tensor) if tensor.is_complex() else tensor for tensor in computed]
    floats = [tensor for tensor in computed if tensor.is_floating_point()]
    return [tensor for tensor in floats if tensor.dim()] or floats or computed


def _is_echo(tensor: Tensor, given: Tensor) -> bool:
    are_plain = all(each.layout == torch.strided and not each.is_nested for each in (tensor, given))
    return are_plain and tensor.shape == given.shape and torch.equal(tensor, given.to(tensor))
