"""`ActivationSparsifier`, with the life cycle and the argument names of torch's experimental class."""

import copy
import functools
import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparseframe.errors import ConfigError, TensorError, located, some, suggest
from sparseframe.layers.sparse_inputs.filters import MaskFilter, check_mask_shape
from sparseframe.model import input_filters
from sparseframe.model.input_filters import InputHook
from sparseframe.pruning.activations.collector import Collector, as_list, read_features
from sparseframe.torch_private import tree_map_only

Function = Callable[..., Any]
_FUNCTIONS = "aggregate_fn", "reduce_fn", "mask_fn"
_COLLECTING = "aggregate"
_MASKING = "sparsify"
_IDLE = "None"


class ActivationSparsifier:
    """Finds a mask for the first input of each registered layer, from the inputs that pass through the model.

    Register layers, run the model, call `step` to make the masks, and `squash_mask` to start applying them. An error
    leaves the hooks and the masks as they were.

    >>> model = nn.Sequential(nn.Linear(4, 2))
    >>> sparsifier = ActivationSparsifier(model, torch.add, lambda total: total.mean(0), lambda mean: mean > 0)
    >>> sparsifier.register_layer(model[0])
    >>> _ = model(torch.tensor([[1.0, -1, 2, -2]]))
    >>> sparsifier.step()
    >>> sparsifier.squash_mask()
    >>> sparsifier.get_mask("0")
    tensor([ True, False,  True, False])
    """

    def __init__(
        self,
        model: nn.Module,
        aggregate_fn: Function | None = None,
        reduce_fn: Function | None = None,
        mask_fn: Function | None = None,
        features: Sequence[Any] | None = None,
        feature_dim: int | None = None,
        **sparse_config: Any,
    ) -> None:
        """Set the defaults for `register_layer`.

        :param model: The model whose layers will be registered.
        :param aggregate_fn: Takes in each input, as `running = aggregate_fn(running, input)`.
        :param reduce_fn: Turns that aggregate into what `mask_fn` reads.
        :param mask_fn: Makes the mask, as `mask_fn(reduce_fn(running), **sparse_config)`.
        :param features: Indices, or lists of them, that each have an aggregate and a mask of their own.
        :param feature_dim: The axis of those indices.
        :param sparse_config: The keyword arguments of `mask_fn`.
        :raises ConfigError: If the model is no module, or the features are no indices.
        """
        if not isinstance(model, nn.Module):
            raise ConfigError(f"expected a torch.nn.Module, not {type(model).__name__}")
        self.model = model
        self.defaults = _options(aggregate_fn, reduce_fn, mask_fn, features, feature_dim, sparse_config)
        self.data_groups: dict[str, dict[str, Any]] = {}
        self.state: dict[str, dict[str, Any]] = {}

    def register_layer(
        self,
        layer: nn.Module,
        aggregate_fn: Function | None = None,
        reduce_fn: Function | None = None,
        mask_fn: Function | None = None,
        features: Sequence[Any] | None = None,
        feature_dim: int | None = None,
        **sparse_config: Any,
    ) -> None:
        """Start to collect the inputs of a layer. Registering it again warns, and starts afresh.

        :param layer: A module of the model.
        :param aggregate_fn: This layer's own, in place of the sparsifier's.
        :param reduce_fn: This layer's own, in place of the sparsifier's.
        :param mask_fn: This layer's own, in place of the sparsifier's.
        :param features: This layer's own, in place of the sparsifier's.
        :param feature_dim: This layer's own, in place of the sparsifier's.
        :param sparse_config: Keyword arguments of `mask_fn`, on top of the sparsifier's.
        :raises ConfigError: If the layer is not in the model, or one of the three functions is missing.
        """
        settings = copy.deepcopy(self.defaults["sparse_config"]) | sparse_config
        given = _options(aggregate_fn, reduce_fn, mask_fn, features, feature_dim, settings)
        name = self._name_of(layer)
        config = self.defaults | {k: v for k, v in given.items() if v is not None}
        config |= {"layer": layer, "hook_state": _COLLECTING}
        state = {"mask": None}
        hook = _hook(name, config, state)
        if name in self.data_groups:
            warnings.warn(f'the layer "{name}" is registered already; its settings are replaced', stacklevel=2)
            _attach(None, self.data_groups[name])
        self.data_groups[name] = config
        self.state[name] = state
        _attach(hook, config)

    def unregister_layer(self, name: str | nn.Module) -> None:
        """Remove a layer's hook and forget its mask.

        :param name: The layer, or its name.
        :raises ConfigError: If it is not registered.
        """
        name = self._registered(name)
        _attach(None, self.data_groups.pop(name))
        del self.state[name]

    def get_mask(self, name: str | None = None, layer: nn.Module | None = None) -> Any:
        """Look up a layer's mask, which is all ones until the first `step`.

        :param name: The layer's name.
        :param layer: The layer, if no name is given.
        :returns: The live mask, or a list of them for a layer with features.
        :raises ConfigError: If the layer is not registered, or has had no input yet.
        """
        if name is None and layer is None:
            raise ConfigError("get_mask needs a name or a layer")
        name = self._registered(layer if name is None else name)
        mask = self.state[name]["mask"]
        if mask is None:
            raise ConfigError(f'"{name}" has no mask yet: run the model on some data first')
        return mask

    def step(self) -> None:
        """Make each layer's mask from its inputs since the last step, and then forget those.

        :raises ConfigError: If a layer has had no input, or its mask is squashed.
        :raises TensorError: If `mask_fn` returns something that is no mask for the input.
        """
        if squashed := [name for name, config in self.data_groups.items() if config["hook_state"] != _COLLECTING]:
            raise ConfigError(f"the mask of {_quoted(squashed)} is squashed; register a layer again to collect anew")
        if idle := [name for name, config in self.data_groups.items() if "data" not in config]:
            raise ConfigError(f"no input has reached {_quoted(idle)} since registering or the last step: run the model")
        masks = [mask for name, config in self.data_groups.items() for mask in as_list(self.get_mask(name), config)]
        earlier = [mask.data for mask in masks]
        try:
            with torch.inference_mode(False), torch.no_grad():
                for name, config in self.data_groups.items():
                    self.update_mask(name, _cloned(config["data"]), config)
        except BaseException:
            for mask, data in zip(masks, earlier, strict=True):
                mask.data = data
            raise
        for config in self.data_groups.values():
            del config["data"]

    def update_mask(self, name: str, data: Any, configs: dict[str, Any]) -> None:
        """Do what `step` does, for one layer.

        :param name: The layer's name.
        :param data: Its aggregate.
        :param configs: Its entry of `data_groups`.
        :raises TensorError: If `mask_fn` returns something that is no mask for the input.
        """
        masks = as_list(self.get_mask(name), configs)
        parts = as_list(data, configs)
        found = [configs["mask_fn"](configs["reduce_fn"](part), **configs["sparse_config"]) for part in parts]
        with located(name or "the model"):
            for k, new in enumerate(found):
                if not isinstance(new, Tensor) or new.isnan().any():
                    raise TensorError(f"mask_fn must return a tensor without NaN, not {new!r:.80}")
                if "shapes" in configs:
                    check_mask_shape(new, configs["shapes"][k])
        for mask, new in zip(masks, found, strict=True):
            mask.data = new.detach().to(mask.device, copy=True)

    def squash_mask(self, attach_sparsify_hook: bool = True, **kwargs: Any) -> None:
        """Stop collecting inputs. No weight changes.

        :param attach_sparsify_hook: Whether to mask each layer's input from now on.
        :param kwargs: Ignored, as in torch's class.
        :raises ConfigError: If a layer has no mask yet, or has been replaced.
        """
        hooks = {}
        hook_state = _MASKING if attach_sparsify_hook else _IDLE
        for name, config in self.data_groups.items():
            self._check_in_place(name)
            hooks[name] = _hook(name, config | {"hook_state": hook_state}, self.state[name])
        if unstepped := [name for name, hook in hooks.items() if hook and self._is_unstepped(name)]:
            warnings.warn(f"the mask of {_quoted(unstepped)} is all ones: was step() called?", stacklevel=2)
        for name, config in self.data_groups.items():
            config["hook_state"] = hook_state
            _attach(hooks[name], config)

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the masks, as COO tensors, and of the settings and aggregates.

        The functions are left out when it is pickled, so `torch.load` reads it with its defaults, even after a lambda.
        """
        groups = {}
        for name, config in self.data_groups.items():
            groups[name] = _Settings(_cloned({k: v for k, v in config.items() if k not in ("hook", "layer")}))
            groups[name]["own_functions"] = [key for key in _FUNCTIONS if config[key] != self.defaults[key]]
        state = tree_map_only(Tensor, Tensor.to_sparse, self.state)
        return {"state": state, "data_groups": groups, "defaults": _Settings(_cloned(self.defaults))}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Replace all layers, masks and hooks.

        :param state_dict: What `state_dict` returned. Where it lacks a function, this sparsifier's own is used.
        :raises ConfigError: If it is no such state, or names a layer that the model lacks.
        """
        try:
            defaults = self.defaults | _cloned(dict(state_dict["defaults"]))
            groups = {}
            hooks = {}
            state = {name: {"mask": _cloned(state_dict["state"][name]["mask"])} for name in state_dict["data_groups"]}
            for name, saved in state_dict["data_groups"].items():
                groups[name] = self._restored(name, saved, defaults)
                hooks[name] = _hook(name, groups[name], state[name])
        except (KeyError, TypeError) as error:
            raise ConfigError(f"this is not a sparsifier's state dict: {error!r}") from error
        for config in self.data_groups.values():
            _attach(None, config)
        self.defaults = defaults
        self.data_groups = groups
        self.state = state
        for name, config in groups.items():
            # A copy of a model comes with the masks of the original.
            input_filters.remove(config["layer"], MaskFilter, functools.partial(_is_the_same, hooks[name]))
            _attach(hooks[name], config)

    def __repr__(self) -> str:
        words = {_COLLECTING: "collecting", _MASKING: "masking", _IDLE: "detached"}
        layers = (f"{name!r}: {words[config['hook_state']]}" for name, config in self.data_groups.items())
        return f"{type(self).__name__}({', '.join(layers)})"

    def _restored(self, name: str, saved: Mapping[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
        layers = dict(self.model.named_modules(remove_duplicate=False))
        if name not in layers:
            raise ConfigError(f'the model has no layer "{name}". {suggest(name, layers)}')
        config = _cloned(dict(saved))
        own = config.pop("own_functions", ())
        known = self.data_groups.get(name) or defaults | dict.fromkeys(own)
        return {key: known[key] for key in _FUNCTIONS} | config | {"layer": layers[name]}  # type: ignore[no-any-return]

    def _name_of(self, layer: object) -> str:
        for name, module in self.model.named_modules():
            if module is layer:
                return str(name)
        raise ConfigError(f"the layer is not part of the model: {layer!r:.80}")

    def _registered(self, layer: object) -> str:
        name = layer if isinstance(layer, str) else self._name_of(layer)
        if name not in self.data_groups:
            raise ConfigError(f'no layer "{name}" is registered. {suggest(name, self.data_groups)}')
        return name

    def _check_in_place(self, name: str) -> None:
        config = self.data_groups[name]
        layer = self.model.get_submodule(name)
        if layer is not config["layer"] or ("hook" in config and config["hook"].id not in layer._forward_pre_hooks):
            raise ConfigError(f'"{name}" or its hook has been replaced, as by compress or load: unregister it')

    def _is_unstepped(self, name: str) -> bool:
        config = self.data_groups[name]
        return "data" in config and all(mask.all() for mask in as_list(self.state[name]["mask"], config))


class _Settings(dict[str, Any]):
    """Pickles as an ordinary mapping, without the functions."""

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, (item for item in self.items() if item[0] not in _FUNCTIONS)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Settings":
        return _Settings(copy.deepcopy(dict(self), memo))


def _options(*values: Any) -> dict[str, Any]:
    options = dict(zip((*_FUNCTIONS, "features", "feature_dim", "sparse_config"), values, strict=True))
    features = read_features(options["features"])
    if features is not None:  # as plain lists, which torch.load accepts
        options["features"] = [list(feature) if feature[1:] else feature[0] for feature in features]
    return options


def _hook(name: str, config: dict[str, Any], state: dict[str, Any]) -> InputHook | None:
    """The hook that a layer's `hook_state` asks for, once it is clear that it can run."""
    with located(name or "the model"):
        features = read_features(config["features"])
        dim = config["feature_dim"]
        if features is not None and type(dim) is not int:
            raise ConfigError(f"features need a feature_dim that is a whole number, not {dim!r:.80}")
        if config["hook_state"] == _COLLECTING:
            if missing := [key for key in _FUNCTIONS if not callable(config[key])]:
                raise ConfigError(f"give {some(missing)} as a function, to register_layer or to the sparsifier")
            return Collector(name, config, state)
        if config["hook_state"] != _MASKING:
            return None
        if state["mask"] is None:
            raise ConfigError("it has no mask yet: run the model on some data, and call step()")
        return MaskFilter(as_list(state["mask"], config), features, dim or 0)


def _attach(hook: InputHook | None, config: dict[str, Any]) -> None:
    """Put `hook` in the place of the layer's present one."""
    if "hook" in config:
        config.pop("hook").remove()
        input_filters.mark(config["layer"])
    if hook is not None:
        config["hook"] = hook.attach(config["layer"])


def _is_the_same(ours: InputHook | None, other: MaskFilter) -> bool:
    if not isinstance(ours, MaskFilter) or (ours.features, ours.feature_dim) != (other.features, other.feature_dim):
        return False
    return all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(ours.masks, other.masks, strict=True))


def _cloned(tree: Any) -> Any:
    with torch.inference_mode(False):
        return tree_map_only(Tensor, lambda tensor: tensor.detach().to_dense().clone(), tree)


def _quoted(names: Sequence[str]) -> str:
    return some(f'"{name}"' for name in names)
