"""Reads and writes the folders of transformers: configurations, weights and tokenizers."""

import copy
import hashlib
import itertools
import json
import math
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn

from sparseframe.errors import ConfigError, SparseframeError, describe, some
from sparseframe.host.extras import require
from sparseframe.model import paging
from sparseframe.model.huggingface import is_model

IMPORT_ADVICE = "this is a sparseframe checkpoint; run `import sparseframe.hf` before you open it"

_WEIGHT_FILES = "model.safetensors", "pytorch_model.bin"
_WEIGHTS_KEY = "transformers_weights"
_ONLY_FOR_TRAINING = "masked_spec_embed"  # which the files of wav2vec 2.0 lack
_LOCAL_IMPLEMENTATIONS = {"eager", "sdpa", "batched_mm", "grouped_mm"}  # any other name may fetch code from the hub


def architecture(model: nn.Module) -> str | None:
    """The model's class name, if transformers alone can rebuild it from its configuration."""
    return type(model).__name__ if is_model(model) and is_own_class(type(model)) else None


def is_own_class(cls: type) -> bool:
    return getattr(_transformers(), cls.__name__, None) is cls


def hub_commit(name: str, revision: str | None) -> str:
    """The commit that a branch or a tag stands for now."""
    cached_file = require("transformers.utils.hub", "a Hugging Face model").cached_file
    with explained(f'cannot load "{name}"'):
        return Path(str(cached_file(name, "config.json", revision=revision))).parent.name


def has_file(name: str, commit: str, file: str) -> bool:
    from transformers.utils.hub import cached_file

    lenient: Any = dict.fromkeys(
        ("_raise_exceptions_for_missing_entries", "_raise_exceptions_for_connection_errors"), False
    )
    return cached_file(name, file, revision=commit, **lenient) is not None


def from_pretrained(
    name: str, class_name: str | None, dtype: str, commit: str | None, paged_above: float = math.inf
) -> tuple[nn.Module, list[str]]:
    """A model from the hub or a folder, as the class it was saved from, and the keys in its files that it does not use.

    Runs no remote code, invents no weights, and takes no codes for weights. With more bytes than `paged_above`, its
    weights are paged.
    """
    with explained(f'cannot load "{name}"'), quiet(), _only_reading(), _local_attention(), _paging(paged_above):
        config = _config(name, commit)
        if config.model_type == "timm_wrapper":
            require("timm", "a model of timm")
            class_name = class_name or f"TimmWrapper{'ForImageClassification' if config.num_labels else 'Model'}"
        if class_name is None and not config.architectures:
            raise ConfigError(f'"{name}" does not say which class it is; set architecture, such as "BertModel"')
        model, found = model_class(class_name or config.architectures[0]).from_pretrained(
            name, config=config, revision=commit, dtype=dtype, output_loading_info=True, trust_remote_code=False
        )
    unused = sorted(found["unexpected_keys"])
    check_quantization(model, unused)
    if missing := sorted(key for key in found["missing_keys"] if not key.endswith(_ONLY_FOR_TRAINING)):
        others = f"; it has {some(unused)}, which that does not use" if unused else ""
        raise ConfigError(f'"{name}" has no weights for {some(missing)} of {type(model).__name__}{others}')
    if companions := [key for key in unused if _goes_with_a_weight(model, key)]:
        raise ConfigError(
            f'"{name}" has {some(companions)}, which {type(model).__name__} does not use. '
            "The weights beside them may be codes that need them, so convert the model to plain floats first"
        )
    return model, unused


def _only_reading() -> AbstractContextManager[object]:
    """transformers would fetch compiled kernels for some quantized models, and ask the Hub to convert pickled ones."""
    return mock.patch.dict(os.environ, USE_HUB_KERNELS="NO", DISABLE_SAFETENSORS_CONVERSION="1")


def _local_attention() -> AbstractContextManager[object]:
    """The modules of GPT-Neo and Bark would ask the Hub for flash attention as they are imported, maybe as a part."""
    library = require("transformers.modeling_flash_attention_utils", "a Hugging Face model")
    is_installed = library.is_flash_attn_available
    return mock.patch.object(library, "is_flash_attn_available", lambda **_: is_installed())


@contextmanager
def _paging(above: float) -> Iterator[None]:
    """transformers builds the model on the meta device first. It is then made to read one tensor after another."""
    library = require("transformers.modeling_utils", "a Hugging Face model")
    safe_open = library.safe_open
    thread = threading.get_ident()
    size = 0

    def place(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal size
        if threading.get_ident() == thread and parameter.is_meta:
            size += parameter.nbytes
        elif threading.get_ident() == thread and size > above and not paging.is_paged(parameter):
            parameter.data = paging.paged(parameter.data)

    def opened(*args: Any, **kwargs: Any) -> Any:
        if size <= above:
            return safe_open(*args, **kwargs)
        stack.enter_context(mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"))
        return safe_open(*args, **kwargs | {"backend": "pread"})

    with ExitStack() as stack:
        if above < math.inf:
            stack.enter_context(nn.modules.module.register_module_parameter_registration_hook(place))
            stack.enter_context(mock.patch.object(library, "safe_open", opened))
        yield


def check_quantization(model: nn.Module, unused: Sequence[str] = ()) -> None:
    """transformers only warns about a quantizer that it does not know, and takes the codes for the weights."""
    for part in filter(is_model, model.modules()):
        settings = getattr(part.config, "quantization_config", None)
        if isinstance(settings, dict) and not _is_known_quantization(settings):
            keys = f", and it ignores {some(unused)}" if unused else ""
            raise ConfigError(
                f'the model\'s quantization_config has the quant_method "{settings.get("quant_method")}", which '
                f"transformers does not know{keys}: its weights would be garbage. Use the model from before quantizing"
            )


def weight_files_bytes(name: str, commit: str | None) -> int | None:
    """The size of the files that `from_pretrained` has loaded the weights from."""
    from transformers.utils.hub import cached_file

    def find(file: str) -> Path | None:
        with suppress(OSError):
            found = cached_file(
                name, file, revision=commit, local_files_only=True, _raise_exceptions_for_missing_entries=False
            )
            return Path(found) if found else None
        return None

    for file in _WEIGHT_FILES:
        if whole := find(file):
            return whole.stat().st_size
        if index := find(f"{file}.index.json"):
            shards = set(json.loads(index.read_bytes())["weight_map"].values())
            return sum((index.parent / shard).stat().st_size for shard in shards)
    return None


def has_dense_weights(folder: Path) -> bool:
    """Whether transformers has saved to a checkpoint's folder since, which also replaces config.json."""
    is_ours = _settings(folder).get(_WEIGHTS_KEY) == IMPORT_ADVICE
    return not is_ours and any(
        (folder / f"{file}{end}").is_file() for file in _WEIGHT_FILES for end in ("", ".index.json")
    )


def stored_dtype(name: str, commit: str | None) -> str | None:
    """The dtype that a pretrained model's configuration states."""
    dtype = _config(name, commit).dtype
    return None if dtype is None else str(dtype).removeprefix("torch.")


def find_preprocessor(name: str, model: Any, commit: str | None = None) -> Any:
    """The tokenizer of a text model, or the processor of another. Raises `ConfigError` if there is none."""
    transformers = _transformers()
    takes_text = model.main_input_name == "input_ids"
    with explained(f'cannot load the {"tokenizer" if takes_text else "processor"} of "{name}"'):
        loader = transformers.AutoTokenizer if takes_text else transformers.AutoProcessor
        found = loader.from_pretrained(name, revision=commit, trust_remote_code=False)
    if (
        takes_text and len(found) <= len(found.all_special_tokens) + 1
    ):  # what transformers makes up when files are absent
        raise ConfigError(f'"{name}" has no tokenizer')
    return found


def write_config(model: Any, folder: Path) -> None:
    """Write a checkpoint's config.json and, for a model that generates, generation_config.json.

    The former names a file of weights that is none. transformers then stops, and quotes that name, which is advice.
    """
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = model.dtype
    config.save_pretrained(folder)
    settings = json.dumps(_settings(folder) | {_WEIGHTS_KEY: IMPORT_ADVICE}, indent=2, sort_keys=True)
    (folder / "config.json").write_text(settings + "\n", encoding="utf-8")
    if model.can_generate():
        # save_pretrained refuses settings that generate() only warns about.
        model.generation_config.to_json_file(folder / "generation_config.json")


def save_pretrained(model: Any, folder: Path, state: dict[str, torch.Tensor]) -> None:
    with quiet():
        model.save_pretrained(folder, state_dict=state)


def config_digest(folder: Path) -> str:
    """The SHA-256 of the settings in config.json. Line endings that git or an editor changed make no difference."""
    return hashlib.sha256(json.dumps(_settings(folder), sort_keys=True).encode()).hexdigest()


def same_vocabulary(model: Any, folder: Path) -> bool:
    """Whether the folder's config.json is of this model's family and vocabulary size, or neither has any."""
    ours = model.config.to_dict() if is_model(model) else {}
    theirs = _settings(folder)
    return all(ours.get(key) == theirs.get(key) for key in ("model_type", "vocab_size"))


def empty_model(folder: Path, class_name: str, attention: str | None) -> nn.Module:
    """The model that `write_config` described, with real buffers and with parameters that take no memory."""
    with explained("cannot build the model from config.json"):
        return empty_of(model_class(class_name), _config(str(folder)), folder, attention)  # type: ignore[no-any-return]


def empty_of(cls: Any, config: Any, folder: Path, attention: str | None, *args: Any, **kwargs: Any) -> Any:
    """As `empty_model`. `folder` may hold its settings for generation, and the other arguments are its own."""
    vars(config).pop(_WEIGHTS_KEY, None)
    with _local_attention(), _parameters_on_meta(), torch.random.fork_rng(devices=[]):
        if attention == "sdpa":  # which is each part's default if it has it, and an error to ask of another
            config._attn_implementation = None
            config._attn_implementation = {"": attention}
        elif attention:
            config._attn_implementation = attention
        model = cls(config, *args, **kwargs) if args else cls._from_config(config, **kwargs)
    if model.can_generate() and (folder / "generation_config.json").is_file():
        model.generation_config = _transformers().GenerationConfig.from_pretrained(folder)
    return model.eval()


def has_pooler(model: nn.Module) -> bool:
    """False for the base of a model whose head needs no pooler, and so left it out."""
    return getattr(model, "pooler", True) is not None


def with_pooler(model: Any, is_wanted: bool) -> Any:
    if not is_wanted:
        model.pooler = None
    return model


def _is_known_quantization(settings: dict[str, Any]) -> bool:
    from transformers.quantizers.auto import AutoHfQuantizer

    with suppress(ValueError), quiet():
        return bool(AutoHfQuantizer.supports_quant_method(settings))
    return False


def _goes_with_a_weight(model: Any, key: str) -> bool:
    """Whether the key lies within a linear layer, a convolution or an embedding of the model, as scales do."""
    parts = key.split(".")
    for root, start in itertools.product((model, model.base_model), (0, 1)):  # a file may have or lack the base's name
        module = root
        for depth, part in enumerate(parts[start:-1], start + 1):
            module = module._modules.get(part)
            if module is None:
                break
            if getattr(module._parameters.get("weight"), "ndim", 0) >= 2:
                return parts[depth:] not in (["weight"], ["bias"])
    return False


def _settings(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / "config.json").read_bytes()))
    except (OSError, TypeError, ValueError, RecursionError):
        return {}


def _transformers() -> Any:
    return require("transformers", "a Hugging Face model")


def _config(name: str, commit: str | None = None) -> Any:
    config = _transformers().AutoConfig.from_pretrained(name, revision=commit, trust_remote_code=False)
    parts = [config]
    while parts:
        part = parts.pop()
        parts += filter(None, (getattr(part, key, None) for key in part.sub_configs))
        for setting in "_attn_implementation", "_experts_implementation":
            if getattr(part, setting, None) not in (None, *_LOCAL_IMPLEMENTATIONS):
                setattr(part, setting, None)
    return config


def model_class(name: str) -> Any:
    transformers = _transformers()
    with _local_attention():
        found = getattr(transformers, name, None) if name.isidentifier() and not name.islower() else None
    if not isinstance(found, type) or not issubclass(found, transformers.PreTrainedModel):
        raise ConfigError(
            f'transformers has no model class "{name}", and sparseframe runs no code that comes with a model'
        )
    return found


@contextmanager
def explained(what: str) -> Iterator[None]:
    try:
        yield
    except SparseframeError:
        raise
    except Exception as error:  # transformers and its hub client raise a great many kinds
        raise ConfigError(f"{what}: {describe(error)}") from error


@contextmanager
def quiet() -> Iterator[None]:
    """Without transformers' own warnings and progress bars. Those of downloads stay."""
    logging = _transformers().logging
    verbosity = logging.get_verbosity()
    earlier = logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    logging.set_verbosity(max(verbosity, logging.ERROR))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(earlier)


@contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Unlike `torch.device("meta")`, this leaves real the buffers that a constructor computes and no file holds."""
    thread = threading.get_ident()

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if threading.get_ident() != thread or parameter.is_meta:
            return None
        return nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield
