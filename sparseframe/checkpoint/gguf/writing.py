"""Writes a Llama-like model as one GGUF file."""

from pathlib import Path
from typing import Any

import torch

from sparseframe.checkpoint.gguf import tensors, vocabulary
from sparseframe.checkpoint.gguf.tensors import library
from sparseframe.checkpoint.manifest import EXPORT_GGUF
from sparseframe.errors import CheckpointError, some
from sparseframe.model import huggingface, pretrained

_ARCHITECTURES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "llama",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
}


def architecture(model: Any) -> str:
    """Its name in llama.cpp. Raises `CheckpointError` if that would compute something else."""
    library()
    if huggingface.saves_only_adapters(model):
        raise CheckpointError("a GGUF file cannot hold this model's adapters; merge them first")
    name = _ARCHITECTURES.get(pretrained.architecture(model) or "")
    if name is None:
        raise CheckpointError(f'format="gguf" takes {some(_ARCHITECTURES, 4)}, and not {type(model).__name__}')
    config = model.config
    if config.hidden_act != "silu":
        raise CheckpointError(f'llama.cpp runs this model with SiLU, and its hidden_act is "{config.hidden_act}"')
    kind = config.rope_parameters["rope_type"]
    if kind not in (("default", "linear", "llama3") if name == "llama" else ("default",)):
        raise CheckpointError(f'format="gguf" cannot hold this model\'s rope_type "{kind}"')
    if name == "qwen2" and _depth(config) * config.num_attention_heads != config.hidden_size:
        raise CheckpointError("llama.cpp takes a Qwen2's heads to fill its hidden_size, and these do not")
    return name


def write(model: Any, tokenizer: Any, folder: Path, notes: list[str]) -> None:
    """One tensor is made at a time."""
    gguf = library()
    config = model.config
    name = architecture(model)
    entries = tensors.entries(model, name, notes)
    if config.rope_parameters["rope_type"] != "default":
        entries.append(tensors.plain("rope_freqs.weight", _slowing(model)))
    writer = gguf.GGUFWriter(folder / EXPORT_GGUF, name)
    try:
        _describe(writer, config, notes)
        writer.add_file_type(tensors.file_type(entries))
        vocabulary.describe(writer, tokenizer, config, notes)
        for entry in entries:
            writer.add_tensor_info(entry.name, entry.byte_shape, tensors.BYTE, entry.bytes, entry.kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for entry in entries:
            writer.write_tensor_data(entry.encode())
    finally:
        writer.close()


def _describe(writer: Any, config: Any, notes: list[str]) -> None:
    context = config.max_position_embeddings
    is_sliding = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if is_sliding and (window := getattr(config, "sliding_window", None)) and window < context:
        context = window
        notes.append(f"llama.cpp has no sliding window for this model, so the file's context is {window:,} tokens.")
    writer.add_quantization_version(library().GGML_QUANT_VERSION)
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(context)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(_depth(config))
    writer.add_value_length(_depth(config))
    writer.add_rope_dimension_count(_depth(config))
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def _depth(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _slowing(model: Any) -> torch.Tensor:
    """What each of the usual rotary frequencies is divided by."""
    rotary = model.model.rotary_emb
    usual = rotary.compute_default_rope_parameters(model.config)[0]
    return torch.div(usual, type(rotary)(model.config).inv_freq)
