"""Parting a module, and joining it again."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from sparseframe.model import layers, savers
from sparseframe.model.layer_masks import Slot
from sparseframe.model.weight_view import PlainWeightView, WeightView, is_in_encoder

Sources = dict[str, tuple[str, ...]]
"""For the name of each parameter, the keys of those that its rows become."""

_CLASSES: dict[type, type["Parted"]] = {}


class Parted(nn.Module):
    """A subclass stands for the class `whole`, and is never instantiated: a module's class is changed to it."""

    whole: ClassVar[type]
    _sources: Sources

    def __init_subclass__(cls) -> None:
        if not issubclass(cls.__bases__[-1], Parted):
            cls.whole = cls.__bases__[-1]
            _CLASSES[cls.whole] = cls

    @staticmethod
    def sources_of(module: Any) -> Sources:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        keys = vars(self).get("_sources", {}).get(name)
        if keys is None:
            return super().__getattr__(name)
        parts = [self._part(key) for key in keys]
        if len(parts) == 1:
            return parts[0]
        if not any(isinstance(part, WeightView) for part in parts):
            return torch.cat(parts)
        like = next(part.stored for part in parts if isinstance(part, WeightView))
        is_plain = is_in_encoder() and not (like.requires_grad and torch.is_grad_enabled())
        shape = sum(map(len, parts)), parts[0].shape[1]
        return (PlainWeightView if is_plain else WeightView)(shape, like.new_empty(0), lambda: torch.cat(parts))

    def _part(self, key: str) -> Tensor:
        layer, _, name = key.partition(".")
        return getattr(self._modules[layer], name)  # type: ignore[no-any-return]

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        """It also takes the keys of the whole module."""
        for name, keys in self._sources.items():
            if prefix + name in state_dict:
                parts = state_dict.pop(prefix + name).chunk(len(keys))
                state_dict.update({prefix + key: part for key, part in zip(keys, parts, strict=True)})
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _forget_weights(self) -> None:
        """Drop any other references to the parameters that it had."""


def can_part(module: nn.Module) -> bool:
    """It must be of torch's own class, with ordinary parameters."""
    if type(module) not in _CLASSES or "forward" in vars(module):
        return False
    parameters = [module._parameters.get(name) for name in _CLASSES[type(module)].sources_of(module)]
    return all(type(each) is nn.Parameter and each.numel() for each in parameters)


@torch.inference_mode(False)
def part(module: Any) -> None:
    """The layers' weights, biases and masks are views of the module's."""
    kind = _CLASSES[type(module)]
    sources = kind.sources_of(module)
    for name, keys in sources.items():
        mask = Slot(module, name).mask
        Slot(module, name).set_mask(None)
        whole = module._parameters.pop(name)
        masks = [None] * len(keys) if mask is None else mask.chunk(len(keys))
        for key, values, own_mask in zip(keys, whole.detach().chunk(len(keys)), masks, strict=True):
            layer, _, role = key.partition(".")
            if role == "weight":
                module._modules[layer] = layers.empty_linear(values.shape[1], len(values), transposed=False)
                module._modules[layer].train(module.training).bias = None
                Slot(module._modules[layer], role).set_mask(own_mask)
            own = whole if len(keys) == 1 else nn.Parameter(values, whole.requires_grad and not values.is_inference())
            setattr(module._modules[layer], role, own)
    module.__class__ = kind
    module._sources = sources
    module._forget_weights()
    module._register_state_dict_hook(_join_for_savers)


@torch.inference_mode(False)
def join(module: Any, earlier: tuple[dict[str, Any], dict[str, Any]] | None = None) -> None:
    """Undo `part`, for dense layers. Its `earlier` parameters and masks come back if given, and else new ones."""
    parameters, masks = earlier or ({**module._parameters, **{n: _joined(module, n) for n in module._sources}}, {})
    for layer in layer_names(module):
        del module._modules[layer]
    del module._sources
    module.__class__ = module.whole
    vars(module)["_parameters"] = parameters
    for name, mask in masks.items():
        Slot(module, name).set_mask(mask)
    for key in [key for key, hook in module._state_dict_hooks.items() if hook is _join_for_savers]:
        del module._state_dict_hooks[key]
    if isinstance(module, nn.RNNBase):
        module._init_flat_weights()


def join_all(model: nn.Module) -> None:
    for module in [each for each in model.modules() if isinstance(each, Parted)]:
        join(module)


def layer_names(module: Parted) -> dict[str, str]:
    """With the name of the weight that each comes from."""
    pairs = ((key, name) for name, keys in module._sources.items() for key in keys)
    return {key.removesuffix(".weight"): name for key, name in pairs if key.endswith(".weight")}


def part_like(model: nn.Module, keys: Collection[str]) -> None:
    """Part the modules that are parted in a state with these keys."""
    for path, module in list(model.named_modules()):
        if can_part(module):
            first = next(iter(_CLASSES[type(module)].sources_of(module).values()))[0]
            if f"{path}.{first}".lstrip(".") in keys:
                part(module)


@contextmanager
def in_parts(model: nn.Module, tied: Collection[nn.Module]) -> Iterator[None]:
    """Parts all but the `tied` modules. In the end only those stay so that have had a layer replaced."""
    before: dict[Any, Any] = {}
    try:
        for module in [each for each in model.modules() if can_part(each) and each not in tied]:
            earlier = module._parameters.copy(), {name: Slot(module, name).mask for name in module._parameters}
            part(module)
            before[module] = earlier, list(module.children())
        yield
    finally:
        for module, (earlier, children) in before.items():
            if list(module.children()) == children:
                join(module, earlier)
                continue
            for key in (key for keys in module._sources.values() for key in keys if len(keys) > 1):
                layer, _, role = key.partition(".")
                if (view := module._modules[layer]._parameters.get(role)) is not None:
                    view.data = view.data.clone()  # or it would keep the whole parameter alive


def _joined(module: Parted, name: str) -> nn.Parameter:
    parts = [module._part(key) for key in module._sources[name]]
    device = "meta" if any(each.is_meta for each in parts) else parts[0].device
    return nn.Parameter(torch.cat([each.detach().to(device) for each in parts]), parts[0].requires_grad)


def _join_for_savers(module: Parted, state: dict[str, Tensor], prefix: str, metadata: object) -> None:
    for name, keys in module._sources.items() if savers.dense_weights.get() is not None else ():
        state[prefix + name] = torch.cat([state.pop(prefix + key) for key in keys])
