"""What sparseframe knows about the models of transformers, which is imported only when one of them is involved."""

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import nn

from sparseframe.errors import ConfigError
from sparseframe.model import embedders


def is_model(model: object) -> bool:
    """Whether `model` is a transformers model."""
    module = sys.modules.get("transformers.modeling_utils")
    return module is not None and isinstance(model, module.PreTrainedModel)


def is_output(output: object) -> bool:
    return isinstance(output, getattr(sys.modules.get("transformers.utils.generic"), "ModelOutput", ()))


def core(model: Any) -> Any:
    """The model within the wrappers of peft and torch.compile."""
    peft: Any = getattr(sys.modules.get("peft.peft_model"), "PeftModel", ())
    if isinstance(model, peft):
        return core(model.get_base_model())
    inner = getattr(model, "_modules", {}).get("_orig_mod")
    return model if inner is None else core(inner)


def saves_only_adapters(model: nn.Module) -> bool:
    """Whether that is what its `save_pretrained` does."""
    is_peft = isinstance(model, getattr(sys.modules.get("peft.peft_model"), "PeftModel", ()))
    return is_peft or bool(getattr(model, "_hf_peft_config_loaded", False))


def is_trainer(trainer: object) -> bool:
    return isinstance(trainer, getattr(sys.modules.get("transformers.trainer"), "Trainer", ()))


def on_optimizer(trainer: Any, receive: Callable[[Any], None]) -> None:
    """Pass on the Trainer's optimizer when it is made. A callback would get it only after a saved state was loaded."""
    if trainer.model_init is not None or trainer.is_deepspeed_enabled:
        raise ConfigError("a Trainer with model_init or DeepSpeed makes weights of its own, which have no masks")
    create = trainer.create_optimizer

    def create_optimizer(*args: Any, **kwargs: Any) -> Any:
        made = create(*args, **kwargs)
        receive(trainer.optimizer)
        return made

    trainer.create_optimizer = create_optimizer
    if trainer.optimizer is not None:
        receive(trainer.optimizer)


def is_causal_language_model(model: nn.Module) -> bool:
    return _is_for_task(model, "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES") and not core(model).config.is_encoder_decoder


def generates_text(model: nn.Module) -> bool:
    return is_causal_language_model(model) and hasattr(model, "generate") and model.main_input_name == "input_ids"


def is_masked_language_model(model: nn.Module) -> bool:
    return _is_for_task(model, "MODEL_FOR_MASKED_LM_MAPPING_NAMES") and not core(model).config.is_encoder_decoder


def is_classifier(model: Any) -> bool:
    """Whether the model may give one class for a whole text."""
    model = core(model)
    if embedders.is_model(model):
        return embedders.kind(model) == "CrossEncoder" and model.num_labels > 1
    return not is_model(model) or (has_head(model, "ForSequenceClassification") and model.config.num_labels > 1)


def is_scorer(model: Any) -> bool:
    """Whether the model gives one number for a text or a pair, as a reranker does."""
    has_scores = embedders.kind(model) == "CrossEncoder" or has_head(model, "ForSequenceClassification")
    return has_scores and not is_classifier(model)


def is_text_encoder(model: Any) -> bool:
    """Whether it is a transformers model without a head, which gives a vector for each token."""
    model = core(model)
    if not is_model(model) or "For" in type(model).__name__ or model.can_generate():
        return False
    return model.main_input_name == "input_ids" and not model.config.is_encoder_decoder


def has_head(model: Any, *endings: str) -> bool:
    """Whether it is of a class of transformers whose name has one of these endings, such as "ForCTC"."""
    return is_model(core(model)) and any(cls.__name__.endswith(endings) for cls in type(core(model)).__mro__)


def class_names(model: Any) -> dict[int, str] | None:
    inner = model.transformers_model if embedders.is_model(model) else model
    return getattr(getattr(inner, "config", None), "id2label", None)


def vocabulary_size(model: Any) -> int | None:
    return getattr(getattr(model, "config", None), "vocab_size", None)


def special_tokens(model: Any) -> set[int]:
    """The numbers of those that the configuration names."""
    values = [value for key, value in vars(model.config).items() if key.endswith("token_id")]
    return {each for own in values for each in (own if isinstance(own, list) else [own]) if isinstance(each, int)}


def decodes(model: Any) -> bool:
    """Whether the model needs an input for its decoder too."""
    return is_model(core(model)) and core(model).config.is_encoder_decoder and not is_classifier(model)


def settle(model: nn.Module, *, for_inference: bool) -> None:
    """RWKV scales its own weights at its first call in eval mode, and back in training mode. Do either now.

    A shallow copy, or a model that is loaded from the weights, would not know, and scale them once more.
    """
    rwkv: Any = getattr(sys.modules.get("transformers.models.rwkv.modeling_rwkv"), "RwkvModel", ())
    for module in [module for module in model.modules() if isinstance(module, rwkv)]:
        training = module.training
        module.training = not for_inference
        module._rescale_layers()
        module.training = training


def head_modules(model: Any) -> set[nn.Module]:
    """The output embedding, the pooler, and all that a task class adds around its base model."""
    heads = set(model.modules()) - set(model.base_model.modules())
    if model.base_model is model and "For" in type(model).__name__:  # T5's task classes are their own base
        heads.update(child for child in model.children() if isinstance(child, nn.Linear))
    for part in model.get_output_embeddings(), getattr(model, "pooler", None):
        heads.update(part.modules() if isinstance(part, nn.Module) else ())
    return heads


def attention(model: Any) -> Literal["eager", "sdpa"] | None:
    """The attention implementation, which the saved configuration leaves out."""
    name = model.config._attn_implementation
    return name if name in ("eager", "sdpa") else None


def custom_function(model: nn.Module) -> str | None:
    """The name of a function for attention or experts that the model runs, and that transformers did not bring."""
    tables = {
        "_attn_implementation": ("transformers.modeling_utils", "ALL_ATTENTION_FUNCTIONS"),
        "_experts_implementation": ("transformers.integrations.moe", "ALL_EXPERTS_FUNCTIONS"),
    }
    configs = {id(config): config for module in model.modules() if (config := vars(module).get("config")) is not None}
    for setting, (home, table) in tables.items():
        functions = getattr(sys.modules.get(home), table, {})
        for name in {str(getattr(config, setting, None)) for config in configs.values()}:
            function = getattr(functions.get(name), "func", functions.get(name))
            if function is not None and not str(getattr(function, "__module__", "")).startswith("transformers."):
                return name
    return None


def is_idle_recorder(hook: Any) -> bool:
    """Whether this is one of the hooks that stay after a call with `output_hidden_states`, and it records nothing."""
    home = "transformers.utils.output_capturing"
    collector = getattr(sys.modules.get(home), "_active_collector", None)
    return getattr(hook, "__module__", None) == home and collector is not None and not collector.get()


def example_inputs(model: Any, sequences: int, length: int) -> dict[str, Any]:
    """For a model that takes tokens, or pictures."""
    if model.main_input_name == "pixel_values":
        side = model.config.image_size
        return {"pixel_values": torch.zeros(sequences, model.config.num_channels, side, side, device="cpu")}
    inputs: dict[str, Any] = {"input_ids": torch.ones(sequences, length, dtype=torch.long, device="cpu")}
    return inputs | {"use_cache": False} if getattr(model.config, "use_cache", False) else inputs


def padded_example(model: Any, lengths: Sequence[int], positions: int) -> dict[str, Any]:
    """Tokens with padding on the right, for a model that takes tokens."""
    is_real = torch.arange(positions, device="cpu") < torch.tensor(lengths, device="cpu")[:, None]
    pad = getattr(model.config, "pad_token_id", None) or 0
    inputs = example_inputs(model, *is_real.shape)
    tokens = inputs["input_ids"] + (pad == 1)
    inputs |= {"input_ids": tokens.where(is_real, pad), "attention_mask": is_real.long()}
    has_decoder = "decoder_input_ids" in inspect.signature(model.forward).parameters
    return inputs | {"decoder_input_ids": tokens[:, :2]} if has_decoder else inputs


def declared_ties(model: nn.Module) -> dict[str, str]:
    """The keys that the model's configuration ties to others, whether or not they still are."""
    return dict(getattr(model, "all_tied_weights_keys", None) or {}) if is_model(model) else {}


def _is_for_task(model: nn.Module, table: str) -> bool:
    if not is_model(core(model)):
        return False
    from transformers.models.auto import modeling_auto

    return any(cls.__name__ in getattr(modeling_auto, table).values() for cls in type(core(model)).__mro__)
