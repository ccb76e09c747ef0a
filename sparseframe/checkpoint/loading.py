"""The function `load`."""

import os
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn

from sparseframe.checkpoint import filters
from sparseframe.checkpoint.folder import file_errors
from sparseframe.checkpoint.hub import checkpoint_folder
from sparseframe.checkpoint.manifest import ENTRIES, Manifest
from sparseframe.checkpoint.reader import Reader, checkpoint_reader
from sparseframe.checkpoint.rebuilding import rebuilt
from sparseframe.checkpoint.state import Item, State, as_tensor, dense_state, key_of, unsaved_buffers
from sparseframe.errors import CheckpointError, ConfigError, PluginError, SparseframeError, blamed, located, some
from sparseframe.host.records import read_switch
from sparseframe.host.registry import default_registry
from sparseframe.host.specs import ActivationStrategy, LayerFormat, Spec
from sparseframe.layers.fused.fusing import Fusion, plan_fusion
from sparseframe.layers.low_precision import tied
from sparseframe.layers.quantized import Origin, QuantizedWeight, module_name
from sparseframe.model import (
    companions,
    experts,
    huggingface,
    input_filters,
    layer_types,
    layers,
    parted,
    routers,
    structure,
)
from sparseframe.model.compressed import CompressedLayer, accepted, as_dense_layer, install
from sparseframe.model.layer_masks import Slot
from sparseframe.model.packed import PackedModule, StoredWeight
from sparseframe.model.reports import Progress, tracked
from sparseframe.model.retired import retire


def load(
    folder: str | os.PathLike[str],
    model: nn.Module | None = None,
    *,
    fuse: bool | None = None,
    mmap: bool = True,
    revision: str | None = None,
    progress: Progress | None = None,
) -> Any:
    """Read a checkpoint that `save` wrote. Compressed layers are never made dense on the way.

    :param folder: The checkpoint's folder, or a string with its name on the Hugging Face Hub, as "owner/model".
    :param model: A fresh instance to load into, which may be on the meta device. It gets new parameters, of the saved
        dtypes, so make optimizers afterwards. Leave it out for a model of transformers or sentence-transformers, which
        is rebuilt in eval mode.
    :param fuse: Whether to fuse the model's transformer blocks, as `compress` does. By default it is as it was saved.
    :param mmap: Whether the weights that are used as they are stored stay in a large file, from which the system reads
        them as needed. That file may then be deleted or saved anew, but not written to.
    :param revision: A branch, a tag or a commit on the Hub.
    :param progress: A callback `progress(stage, done, total)`.
    :returns: The loaded model.
    :raises CheckpointError: If the checkpoint is damaged, newer, or of another model. `model` is then as it was.
    :raises PluginError: If it needs a plugin that is missing.
    :raises ConfigError: If an argument is of the wrong kind.
    """
    if model is not None and not isinstance(model, nn.Module):
        raise ConfigError(f"model: expected a torch.nn.Module, not {type(model).__name__}")
    if fuse is not None and not isinstance(fuse, bool):
        raise ConfigError(f"fuse: expected true or false, found {fuse!r:.40}")
    path = checkpoint_folder(folder, revision)
    with (
        located(path),
        _as_checkpoint_errors(),
        file_errors("cannot read"),
        checkpoint_reader(path, read_switch(mmap, "mmap")) as (reader, record),
    ):
        _check_plugins(reader.manifest)
        with torch.inference_mode(False):
            parameters = [] if model is None else list(model.named_parameters())
            model = rebuilt(path, reader, record.files) if model is None else model
            huggingface.settle(model, for_inference=False)
            with _restored_on_error(model):
                model = _fill(model, reader, progress)
                reader.check_manifest()  # last, since any other error says more
                fuses = reader.manifest.fused if fuse is None else fuse
                (plan_fusion(model, {}) if fuses else Fusion()).install(model)
                companions.remember(model, path, record.files)
    retire(parameters, model, "load", frozen=False)
    return model


def _check_plugins(manifest: Manifest) -> None:
    """Names all that are missing, at once."""
    registry = default_registry()
    formats = registry.offers(LayerFormat)
    needs: list[tuple[type[Spec], str]] = []
    for weight in manifest.weights.values():
        if weight.format in formats:
            referenced = formats[weight.format].load()._referenced
            needs += [(kind, str(name)) for key, kind in referenced.items() if (name := weight.settings.get(key))]
        elif weight.format != ENTRIES:
            needs.append((LayerFormat, weight.format))
    needs += [(ActivationStrategy, each.strategy) for own in manifest.filters.values() for each in own if each.strategy]
    missing: dict[str, list[str]] = {}
    for kind, name in dict.fromkeys(needs):
        provider, _, own = name.rpartition(":")
        status = getattr(registry.plugins.get(provider), "status", "not installed")
        if provider and status != "loaded":
            missing.setdefault(f'the plugin "{provider}" is {status}', []).append(f'{kind.kind} "{own}"')
        else:
            registry.get(kind, name)
    if missing:
        raise PluginError("; ".join(f"{who}, and the checkpoint needs its {some(own)}" for who, own in missing.items()))


def _fill(model: nn.Module, reader: Reader, progress: Progress | None) -> nn.Module:
    devices = {key: _device(item) for key, item in dense_state(model).items()}
    for table in tied.tables_of(model):
        table.untie(torch.empty(table.weight.shape, dtype=table.weight.dtype, device="meta"))
    model = layers.replace(model, {m: _dense_shell(m) for m in model.modules() if isinstance(m, CompressedLayer)})
    parted.join_all(model)
    structure.reshape(model, reader.manifest.structure)
    _shape_experts(model, reader, devices)
    parted.part_like(model, reader.shapes)
    state: Any = dense_state(model)
    devices |= {key: _device_near(key, devices) for key in state.keys() - devices.keys()}
    _compare(state, reader)
    modules = dict(model.named_modules(remove_duplicate=False))
    owners = {key_of(name): module for name, module in modules.items()}
    _set_filters(modules, reader)

    loaded: State = {}
    masks: dict[str, Tensor] = {}
    for key in tracked(reader.stored, "load", progress):
        with located(key):
            if spec := reader.format(key):
                packed = _restored(spec, reader.weight(key), owners.get(key))
                loaded[key] = packed if devices[key].type == "cpu" else packed.to(devices[key])
                if reader.mapped is not None:
                    reader.mapped.drop_pages()
                continue
            _check_orientation(reader, key, owners.get(key))
            tensor, mask = reader.dense(key)
            loaded[key] = _in_place_of(as_tensor(state[key]), tensor.to(devices[key]))
            masks |= {} if mask is None else {key: mask.to(devices[key])}

    tensors: Any = OrderedDict()
    tensors._metadata = getattr(model.state_dict(), "_metadata", None)
    replacements = dict[nn.Module, nn.Module]()
    quantized = dict[str, QuantizedWeight]()
    for key in state:
        source = reader.manifest.tied.get(key, key)
        item = loaded[source]
        if isinstance(item, CompressedLayer) and key != source and isinstance(owners.get(key), nn.Embedding):
            is_free = not isinstance(state[key], QuantizedWeight)
            if reason := tied.obstacle(owners[key], item) if is_free else "it is quantized in the model":
                raise CheckpointError(f"{key} is tied to {source} in the checkpoint, but {reason}")
            tied.tie(owners[key], item)
            continue
        if isinstance(state[key], QuantizedWeight) and not isinstance(item, QuantizedWeight):
            raise CheckpointError(f"{key} is quantized in the model and not in the checkpoint: pass a fresh instance")
        if isinstance(item, CompressedLayer):
            if owners.get(key) is not owners[source]:
                raise CheckpointError(f"{key} and {source} are one layer in the checkpoint, and two in the model")
            replacements[owners[key]] = item
        elif isinstance(item, QuantizedWeight):
            quantized[key] = item
        else:
            tensors[key] = item
            _set_mask(modules, key, masks.get(source))
    model = install(model, replacements)
    model.load_state_dict(tensors, strict=False, assign=True)  # the keys have been compared
    given = model
    model = _install(model, quantized, state)
    for key, (module, name) in unsaved_buffers(model).items():
        if dtype := reader.manifest.buffer_dtypes.get(key):
            module._buffers[name] = getattr(module, name).to(getattr(torch, dtype))
    if empty := [name for name, tensor in (*model.named_parameters(), *model.named_buffers()) if tensor.is_meta]:
        raise CheckpointError(f"the model's {some(empty)} is not part of its state; build the model on a real device")
    for replaced in replacements:
        del replaced.weight  # a model that also keeps its layers in a plain list must fail, not run on random weights
    for path, _, name in (key.rpartition(".") for key in quantized if model is not given):
        given.get_submodule(path)._parameters.pop(name, None)  # and so must one that a new graph has replaced
    return model


def _shape_experts(model: nn.Module, reader: Reader, devices: dict[str, torch.device]) -> None:
    """As many as the checkpoint has, stacked or split as there. `devices` gets their new keys."""
    for module in list(filter(experts.is_split, model.modules())):
        experts.join(module)
    found = {module: name for name, module in model.named_modules() if layer_types.expert_stacks(module)}
    fewer = {}
    for module, name in found.items():
        stack = key_of(name, "down_proj")
        count = routers.count_of(module)
        split_count = sum(f"{stack}.{number}.weight" in reader.shapes for number in range(count))
        if 0 < (kept := split_count or next(iter(reader.shapes.get(stack, ())), 0)) < count:
            fewer[module] = torch.arange(kept, device="cpu")
    if fewer and fewer.keys() == routers.mixtures(model).keys():
        routers.keep_experts(model, fewer)
    for module, name in found.items():
        if key_of(name, "down_proj.0.weight") in reader.shapes and experts.can_split(module):
            experts.split(module)
        device = devices.get(key_of(name, "down_proj")) or devices[key_of(name, "down_proj.0.weight")]
        devices.update({key_of(name, key): device for key in module.state_dict()})


def _compare(state: State, reader: Reader) -> None:
    shapes = reader.shapes
    if missing := [key for key in state if key not in shapes]:
        raise CheckpointError(f"the model has {some(missing)}, which the checkpoint lacks")
    if unknown := [key for key in shapes if key not in state]:
        raise CheckpointError(f"the checkpoint has {some(unknown)}, which the model lacks")
    for key, item in state.items():
        tensor = as_tensor(item)
        if not nn.parameter.is_lazy(tensor) and tuple(tensor.shape) != shapes[key]:
            raise CheckpointError(
                f"{key} is {list(shapes[key])} in the checkpoint and {list(tensor.shape)} in the model"
            )


def _check_orientation(reader: Reader, key: str, layer: nn.Module | None) -> None:
    """A square weight has the right shape either way round, and early checkpoints have no checksum of the manifest."""
    weight = reader.manifest.weights.get(key)
    if weight is None or layer is None or key in reader.manifest.tied.values():
        return
    if weight.settings.get("transposed") != (layers.is_linear(layer) and layers.is_transposed(layer)):
        raise CheckpointError(f"the manifest's transposed does not fit the model's {type(layer).__name__}")


def _install(model: nn.Module, weights: dict[str, QuantizedWeight], state: State) -> nn.Module:
    """Each rewrite puts its weights in. In a model that is quantized alike, they take the old ones' place."""
    new: dict[str, dict[str, QuantizedWeight]] = {}
    for key, weight in weights.items():
        earlier = state[key]
        if not isinstance(earlier, QuantizedWeight):
            new.setdefault(repr(weight.origin), {})[key] = weight
        elif earlier.origin == weight.origin:
            model.set_submodule(module_name(key), weight)
        else:
            raise CheckpointError(f"{key} is quantized in another way in the model: pass a fresh instance")
    for group in new.values():
        origin = cast(Origin, next(iter(group.values())).origin)
        with origin.blamed():
            model = origin.make().install(model, group)
    return model


def _set_filters(modules: dict[str, nn.Module], reader: Reader) -> None:
    for module in modules.values():
        input_filters.remove(module)
    for name, records in reader.manifest.filters.items():
        layer = modules.get(name)
        if layer is None:
            raise CheckpointError(f"the checkpoint sparsifies the input of {name}, which the model lacks")
        channels = layer.in_channels if isinstance(layer, layer_types.CONVOLUTIONS) else None
        channels = layers.matrix(layer).shape[1] if layers.is_linear(layer) else channels
        axis = -1 - len(layer.kernel_size) if isinstance(layer, layer_types.CONVOLUTIONS) else -1
        with located(name):
            if channels is not None and any(record.strategy and record.axis != axis for record in records):
                raise CheckpointError(f"its input's strategy must be along axis {axis}, where the channels are")
            for each in filters.decode(name, records, reader.tensor, channels):
                each.attach(layer)


def _restored(spec: LayerFormat, stored: StoredWeight, module: nn.Module | None) -> PackedModule:
    target = spec.load()
    with blamed(f'the layer format "{spec.name}"'):
        if not issubclass(target, CompressedLayer):  # a weight that its layer holds
            return cast(PackedModule, target.restore(module, stored))
        if module is None:
            raise CheckpointError("it is a compressed layer's weight, and the model has no layer there")
        if input_filters.has_other_hooks(module):
            raise CheckpointError(
                "the model's layer has hooks, which a compressed one would lose; add them after loading"
            )
        return accepted(target.restore(module, stored), spec)


def _in_place_of(current: Tensor, tensor: Tensor) -> Tensor:
    if current.is_floating_point() != tensor.is_floating_point():
        raise CheckpointError(f"it is {tensor.dtype} in the checkpoint and {current.dtype} in the model")
    # One Parameter object under all of its keys is what keeps tied weights tied.
    return nn.Parameter(tensor, current.requires_grad) if isinstance(current, nn.Parameter) else tensor


def _set_mask(modules: dict[str, nn.Module], key: str, mask: Tensor | None) -> None:
    path, _, name = key.rpartition(".")
    if path in modules and not (slot := Slot(modules[path], name)).is_blocked:
        slot.set_mask(mask)
    elif mask is not None:
        raise CheckpointError(f"the model has no place for the mask of {key}")


def _device(item: Item) -> torch.device:
    device = as_tensor(item).device
    return torch.device("cpu") if device.type == "meta" else device


def _device_near(key: str, devices: dict[str, torch.device]) -> torch.device:
    """For a key that parting or joining a module has made: that of the module's earlier tensors."""
    parts = key.split(".")
    prefixes = ("".join(f"{part}." for part in parts[:end]) for end in reversed(range(len(parts))))
    return next(device for prefix in prefixes for other, device in devices.items() if other.startswith(prefix))


def _dense_shell(layer: CompressedLayer) -> nn.Module:
    """Frozen if the user has frozen the layer's weight. One without parameters was frozen by no user."""
    own = [parameter.requires_grad for parameter in layer.parameters() if parameter is not layer.bias]
    shell = as_dense_layer(layer).requires_grad_(any(own) or not own).train(layer.training)
    shell.register_parameter("bias", layer.bias)
    return shell


@contextmanager
def _restored_on_error(model: nn.Module) -> Iterator[None]:
    """Loading only rebinds names and changes classes, so putting back what each module held undoes it."""
    modules = [(module, type(module)) for module in model.modules()]
    tables: list[Any] = [vars(module) for module, _ in modules]
    tables += [table for own in tables for table in own.values() if isinstance(table, dict | set)]
    copies = [table.copy() for table in tables]
    try:
        yield
    except BaseException:
        for table, earlier in zip(tables, copies, strict=True):
            table.clear()
            table.update(earlier)
        for module, kind in modules:
            module.__class__ = kind
        raise


@contextmanager
def _as_checkpoint_errors() -> Iterator[None]:
    try:
        yield
    except (CheckpointError, PluginError):
        raise
    except SparseframeError as error:
        raise CheckpointError(str(error)) from error
