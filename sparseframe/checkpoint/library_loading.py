"""Makes `from_pretrained` open a checkpoint."""

import copy
import json
import os
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sparseframe.checkpoint import hub
from sparseframe.checkpoint.folder import opened
from sparseframe.checkpoint.loading import load
from sparseframe.checkpoint.manifest import MANIFEST, Embedder, TransformersModel
from sparseframe.errors import CheckpointError, ConfigError, located, some
from sparseframe.host.extras import require
from sparseframe.host.records import build
from sparseframe.model import assembly, companions, pretrained, savers
from sparseframe.model.patching import wrap

_OF_THE_HUB = "cache_dir", "force_download", "local_files_only", "token"
_WITHOUT_EFFECT = (
    *_OF_THE_HUB,
    *("revision", "subfolder", "proxies", "code_revision", "trust_remote_code", "tqdm_class", "name_or_path"),
    *("use_safetensors", "weights_only", "disable_mmap", "low_cpu_mem_usage", "ignore_mismatched_sizes"),
    *("_from_auto", "_from_pipeline", "_commit_hash", "_fast_init"),
)
_REFUSED = (
    *("quantization_config", "load_in_4bit", "load_in_8bit", "gguf_file", "state_dict", "variant", "key_mapping"),
    *("use_kernels", "kernel_config", "fusion_config", "distributed_config", "tp_plan", "tp_size", "device_mesh"),
    *("max_memory", "offload_folder"),
)

_later_modules: ContextVar[dict[tuple[str, str], nn.Module] | None] = ContextVar("later_modules", default=None)
"""Those that came with the latest model, by its name and their folder. sentence-transformers asks for them next."""


def install() -> None:
    wrap(require("transformers", "sparseframe.hf").PreTrainedModel, "from_pretrained", _from_pretrained)


def _from_pretrained(
    method: Callable[..., Any], cls: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any
) -> Any:
    name = pretrained_model_name_or_path
    if name is None or assembly.supplied.get() is not None:
        return method(cls, name, *args, **kwargs)
    _later_modules.set(None)
    savers.guard()  # sentence-transformers may have been imported since
    folder = Path(name, kwargs.get("subfolder") or "")
    if not (folder / MANIFEST).is_file() or pretrained.has_dense_weights(folder):
        try:
            return method(cls, name, *args, **kwargs)  # first, so that other models cost the Hub no further request
        except (OSError, ValueError) as error:
            if os.path.lexists(name):
                raise
            folder = _fetched(str(name), kwargs, error)
    with located(name):
        return _opened(cls, str(name), folder, args, dict(kwargs))


def _fetched(name: str, kwargs: dict[str, Any], failure: Exception) -> Path:
    """Raises `failure`, which is that of transformers, if this is no checkpoint either."""
    options = {key: kwargs[key] for key in _OF_THE_HUB if key in kwargs}
    try:
        return hub.fetched(name, revision=kwargs.get("revision"), subfolder=kwargs.get("subfolder") or "", **options)
    except CheckpointError:
        if pretrained.IMPORT_ADVICE in str(failure):
            raise
    raise failure


def _opened(cls: Any, name: str, folder: Path, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    has_adapter = (kwargs.pop("adapter_kwargs", None) or {}).get("_adapter_model_path")
    if refused := [key for key in _REFUSED if kwargs.pop(key, None)] + ["an adapter"] * bool(has_adapter):
        raise ConfigError(f"a sparseframe checkpoint cannot be opened with {some(refused)}; export it for that")
    for key in _WITHOUT_EFFECT:
        kwargs.pop(key, None)
    dtype = kwargs.pop("dtype", None) or kwargs.get("torch_dtype")
    kwargs.pop("torch_dtype", None)
    device = _device(kwargs.pop("device_map", None))
    generation = kwargs.pop("generation_config", None)
    wants_report = kwargs.pop("output_loading_info", False)
    fuse = kwargs.pop("fuse", None)
    has_pooler = kwargs.pop("add_pooling_layer", True)
    with opened(folder, MANIFEST) as record:
        content = record.content
    fresh = _empty(cls, name, folder, content, args, kwargs)
    _part(fresh, cls, folder)  # which raises before any weight is read
    embedder = content.get("embedder") and build(Embedder, content["embedder"], "embedder")
    whole = assembly.assembled(assembly.hollowed(fresh), folder, embedder.kind) if embedder else fresh
    load(folder, whole, fuse=True if fuse is None and content["version"] < 5 else fuse)  # earlier ones do not say
    model = pretrained.with_pooler(_part(fresh, cls, folder), has_pooler)
    companions.remember(model, folder, record.files)
    if embedder:
        _offer_later_modules(whole, name, folder)
    if dtype not in (None, "auto") and (dtype := _dtype(dtype)) != model.dtype:
        whole.to(dtype)
    if device is not None:
        whole.to(device)
    if generation is not None:
        model.generation_config = generation
    model.config.dtype = model.dtype
    report: Any = {"missing_keys": set(), "unexpected_keys": set(), "mismatched_keys": set(), "error_msgs": []}
    return (model, report) if wants_report else model


def _part(saved: Any, cls: Any, folder: Path) -> Any:
    """The saved model, its base, or a `cls` of some of its modules, as T5's encoder is."""
    if found := [each for each in (saved, saved.base_model) if isinstance(each, cls)]:
        return found[0]
    if isinstance(saved.config, cls.config_class):
        part = pretrained.empty_of(cls, copy.deepcopy(saved.config), folder, None)
        children = dict(part.named_children())
        is_within = all(isinstance(getattr(saved, name, None), type(child)) for name, child in children.items())
        has_head = any(isinstance(child, nn.Linear) for child in children.values())
        if is_within and not has_head and not list(part.parameters(recurse=False)):
            part._modules.update({name: getattr(saved, name) for name in children})
            return part
    raise CheckpointError(
        f"it holds a {type(saved).__name__}, so a {cls.__name__} would have random weights. "
        "Open it as that class, or export it"
    )


def _empty(cls: Any, name: str, folder: Path, content: dict[str, Any], args: tuple[Any, ...], kwargs: Any) -> Any:
    """The saved class, or `cls` if it may take the same weights, with the caller's changes to the configuration."""
    origin = content.get("transformers") and build(TransformersModel, content["transformers"], "transformers")
    if not origin and pretrained.is_own_class(cls):
        raise CheckpointError("transformers cannot rebuild its model, so pass a fresh one: sf.load(folder, model=...)")
    if origin and pretrained.is_own_class(cls):
        cls = pretrained.model_class(origin.architecture)
    config = kwargs.pop("config", None)
    attention = kwargs.pop("attn_implementation", None) or getattr(config, "_attn_implementation", None)
    if config is None or isinstance(config, str | os.PathLike):
        config, kwargs = cls.config_class.from_pretrained(config or folder, return_unused_kwargs=True, **kwargs)
    config = copy.deepcopy(config)
    config.name_or_path = name
    model = pretrained.empty_of(cls, config, folder, attention or getattr(origin, "attention", None), *args, **kwargs)
    return pretrained.with_pooler(model, getattr(origin, "pooler", True))


def _offer_later_modules(whole: Any, name: str, folder: Path) -> None:
    """Their own files hold only dense weights, without masks or int8 inputs."""
    paths = {each["name"]: each["path"] for each in json.loads((folder / "modules.json").read_bytes())}
    _later_modules.set({(name, paths[key]): module for key, module in list(whole.named_children())[1:]})
    wrap(require("sentence_transformers.base.modules", "this checkpoint").Module, "load_torch_weights", _later_module)


def _later_module(method: Callable[..., Any], cls: Any, model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
    loaded = (_later_modules.get() or {}).pop((str(model_name_or_path), kwargs.get("subfolder", "")), None)
    if loaded is None or type(kwargs.get("model")) is not type(loaded):
        return method(cls, model_name_or_path, *args, **kwargs)
    vars(kwargs["model"]).update(vars(loaded))  # some callers ignore the result
    return kwargs["model"]


def _dtype(dtype: Any) -> torch.dtype:
    found = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not isinstance(found, torch.dtype):
        raise ConfigError(f"dtype: expected one such as torch.float32, found {dtype!r:.40}")
    return found


def _device(device_map: Any) -> Any:
    """Left to choose, it stays on the CPU, where the kernels are."""
    devices = set(device_map.values()) if isinstance(device_map, dict) else {device_map}
    if len(devices) > 1 or "disk" in devices:
        raise ConfigError("device_map: a sparseframe checkpoint opens on one device")
    return None if devices & {"auto", "balanced", "balanced_low_0", "sequential"} else next(iter(devices), None)
