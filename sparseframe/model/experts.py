"""Mixtures of experts, whose weights transformers stacks in 3-D parameters.

A module that is split has a list of linear layers in place of each stack, so each expert is a layer like any other.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from sparseframe.model import layer_types, layers, paging, savers
from sparseframe.model.layer_masks import Slot
from sparseframe.model.layer_types import expert_stacks


def is_split(module: nn.Module) -> bool:
    return getattr(vars(module).get("forward"), "func", None) is _forward


def can_split(module: nn.Module) -> bool:
    stacks = [module._parameters[name] for name in expert_stacks(module)]
    is_usual = layer_types.weights_of(module) == layer_types.built_in_weights(module) and "forward" not in vars(module)
    return bool(stacks) and is_usual and all(type(stack) is nn.Parameter for stack in stacks)


@torch.inference_mode(False)
def split(module: Any) -> None:
    """The layers' weights, biases and masks are views of the stacks."""
    for name in expert_stacks(module):
        mask = Slot(module, name).mask
        Slot(module, name).set_mask(None)
        stack = module._parameters.pop(name)
        biases = module._parameters.pop(f"{name}_bias", None)
        experts = nn.ModuleList()
        for number in range(len(stack)):
            weight = _oriented(module, stack.detach()[number])
            layer: Any = layers.empty_linear(weight.shape[1], len(weight), transposed=False)
            layer.weight = _like(stack, weight)
            layer.bias = None if biases is None else _like(biases, biases.detach()[number])
            Slot(layer, "weight").set_mask(None if mask is None else _oriented(module, mask[number]))
            experts.append(layer)
        module._modules[name] = experts.train(module.training)
    vars(module)["forward"] = functools.partial(_forward, module)
    module._register_state_dict_hook(_stack_for_savers)


@torch.inference_mode(False)
def join(module: Any, parameters: dict[str, Any] | None = None, masks: dict[str, Any] | None = None) -> None:
    """Undo `split`, for dense layers. Its earlier `parameters` and `masks` come back if given, and else new ones."""
    lists = {name: module._modules.pop(name) for name in _lists(module)}
    for name, experts in lists.items() if parameters is None else ():
        for part, key in ("weight", name), ("bias", f"{name}_bias"):
            if (own := [getattr(layer, part) for layer in experts])[0] is not None:
                module._parameters[key] = _like(own[0], _stacked(module, own))
    masks = masks or {name: _stacked_mask(module, experts) for name, experts in lists.items()}
    vars(module).update(_parameters=module._parameters if parameters is None else parameters)
    for name, mask in masks.items():
        Slot(module, name).set_mask(mask)
    del vars(module)["forward"]
    for key in [key for key, hook in module._state_dict_hooks.items() if hook is _stack_for_savers]:
        del module._state_dict_hooks[key]


@contextmanager
def one_by_one(model: nn.Module) -> Iterator[None]:
    """Splits the model's experts. In the end only those modules stay so that have had a layer replaced."""
    modules = list(filter(can_split, model.modules())) if isinstance(model, nn.Module) else []
    before = {}
    try:
        for module in modules:
            parameters = module._parameters.copy()
            masks = {name: Slot(module, name).mask for name in expert_stacks(module)}
            split(module)
            before[module] = parameters, masks, {layer: Slot(layer, "weight").mask for layer in _layers(module)}
        yield
    finally:
        for module, (parameters, masks, own) in before.items():
            if _layers(module) == list(own):
                has_same_masks = all(Slot(layer, "weight").mask is mask for layer, mask in own.items())
                join(module, parameters, masks if has_same_masks else None)
            else:
                for layer in set(own) & set(_layers(module)):  # whose views would keep the whole stacks alive
                    layer._apply(
                        lambda view: paging.beside(view, view.detach().clone(memory_format=torch.contiguous_format))
                    )


def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """What each of transformers' own implementations computes. An index past the last expert stands for none."""
    ups, downs = (module._modules[name] for name in _lists(module))
    factors = top_k_weights.flatten()
    total = torch.zeros_like(hidden_states, dtype=torch.promote_types(hidden_states.dtype, torch.float32))
    for number, choices in _choices(top_k_index.flatten(), len(ups)):
        tokens = choices // top_k_index.shape[-1]
        x = ups[number](hidden_states[tokens])
        y = downs[number](module._apply_gate(x) if "gate_up_proj" in module._modules else module.act_fn(x))
        if getattr(module, "has_post_expert_norm", False):
            y = module._apply_post_expert_norm(y, torch.full_like(tokens, number))
        total.index_add_(0, tokens, (y * factors[choices, None]).to(total.dtype))
    return total.to(hidden_states.dtype)


def _choices(chosen: Tensor, count: int) -> list[tuple[int, Tensor]]:
    """The experts to run, each with its places in `chosen`. A graph cannot leave out those that have none."""
    if torch.compiler.is_compiling():
        return [(number, (chosen == number).nonzero()[:, 0]) for number in range(count)]
    places = chosen.argsort(stable=True).split(chosen.bincount(minlength=count).tolist())
    return [(number, own) for number, own in enumerate(places[:count]) if len(own)]


def _stack_for_savers(module: Any, state: dict[str, Tensor], prefix: str, metadata: object) -> None:
    for name in _lists(module) if savers.dense_weights.get() is not None else ():
        for part, key in ("weight", name), ("bias", f"{name}_bias"):
            keys = [f"{prefix}{name}.{number}.{part}" for number in range(len(module._modules[name]))]
            if keys[0] in state:
                state[prefix + key] = _stacked(module, [state.pop(each) for each in keys])


def _lists(module: nn.Module) -> list[str]:
    return [name for name in layer_types.EXPERT_STACKS if name in module._modules]


def _layers(module: Any) -> list[nn.Module]:
    return [layer for name in _lists(module) for layer in module._modules[name]]


def _oriented(module: Any, tensor: Tensor) -> Tensor:
    return tensor.T if module.is_transposed and tensor.dim() == 2 else tensor


def _stacked(module: Any, tensors: list[Tensor]) -> Tensor:
    on_meta = any(tensor.is_meta for tensor in tensors)
    return torch.stack([_oriented(module, each.detach().to("meta" if on_meta else each.device)) for each in tensors])


def _stacked_mask(module: Any, experts: Any) -> Tensor | None:
    masks = [Slot(layer, "weight").mask for layer in experts]
    if all(mask is None for mask in masks):
        return None
    whole = torch.ones_like(experts[0].weight, dtype=torch.bool)
    return paging.beside(experts[0].weight, _stacked(module, [whole if mask is None else mask for mask in masks]))


def _like(parameter: Tensor, values: Tensor) -> nn.Parameter:
    return nn.Parameter(values, parameter.requires_grad and not values.is_inference())
