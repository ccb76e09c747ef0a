"""The export for llama.cpp, as transformers' own reader of GGUF files understands it."""

import json

import gguf
import pytest
import tokenizers
import torch
import transformers as hf
from click.testing import CliRunner

import sparseframe as sf
import tiny_models
from layers.fused.blocks import stirred
from sparseframe.cli import main

SIZE = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "initializer_range": 0.1}
SIZE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def built(kind=hf.LlamaForCausalLM, **settings):
    return stirred(kind(kind.config_class(**SIZE | settings)))


def byte_tokenizer(**settings):
    core = tokenizers.ByteLevelBPETokenizer(**settings)
    core.train_from_iterator(tiny_models.texts(), 280, special_tokens=["<end>"], show_progress=False)
    return hf.PreTrainedTokenizerFast(tokenizer_object=core._tokenizer, eos_token="<end>")


def read(folder):
    reader = gguf.GGUFReader(folder / "model.gguf")
    return {key: field.contents() for key, field in reader.fields.items()}, {t.name: t for t in reader.tensors}


@torch.no_grad()
def assert_reopens(model, folder, tolerance):
    report = sf.export(model, folder, format="gguf", tokenizer=byte_tokenizer())
    reopened = hf.AutoModelForCausalLM.from_pretrained(folder, gguf_file="model.gguf", dtype=torch.float32)
    tokens = torch.randint(300, (2, 20))
    found, expected = (each(tokens).logits for each in (reopened, model))
    assert (found - expected).norm() <= tolerance * expected.norm()
    return report


@pytest.mark.parametrize(("group_size", "kind"), [(16, "Q8_0"), (32, "Q4_0"), (64, "Q4_0")])
def test_int4_keeps_its_codes_as_q4(group_size, kind, tmp_path):
    model = built(tie_word_embeddings=True)
    sf.compress(model, weights="int4", group_size=group_size)
    assert_reopens(model, tmp_path, 0.02 if kind == "Q8_0" else 2e-4)
    tensors = read(tmp_path)[1]
    assert {t.tensor_type.name for t in tensors.values()} == {"F32", kind} and "output.weight" not in tensors


@pytest.mark.parametrize("kind", [hf.LlamaForCausalLM, hf.MistralForCausalLM, hf.Qwen2ForCausalLM, hf.Qwen3ForCausalLM])
def test_floats_are_kept_and_int8_becomes_q8(kind, tmp_path):
    is_qwen3 = kind is hf.Qwen3ForCausalLM  # whose heads transformers takes to be 128 wide
    model = built(kind, tie_word_embeddings=is_qwen3, head_dim=128 if is_qwen3 else 16)
    sf.prune(model, "2:4")
    dense = assert_reopens(model, tmp_path / "dense", 1e-5)
    assert ("output.weight" in read(tmp_path / "dense")[1]) is not model.config.tie_word_embeddings
    sf.compress(model, weights="int8", group_size=64)
    small = assert_reopens(sf.quantize(model).model, tmp_path / "int8", 0.02)
    tensors = read(tmp_path / "int8")[1]
    assert {(len(t.shape), t.tensor_type.name) for t in tensors.values()} == {(1, "F32"), (2, "Q8_0")}
    assert small.weight_bytes < 0.35 * dense.weight_bytes + 30_000
    stored = gguf.dequantize(tensors["blk.1.ffn_down.weight"].data, gguf.GGMLQuantizationType.Q8_0)
    expected = model.model.layers[1].mlp.down_proj.weight + 0
    torch.testing.assert_close(torch.from_numpy(stored), expected, atol=0, rtol=2**-11)


@pytest.mark.parametrize(
    ("settings", "kinds"),
    [({"weights": "bfloat16"}, {"BF16"}), ({"weights": "int8", "group_size": 16}, {"Q8_0", "F16"})],
)
def test_other_precisions_and_ragged_rows(settings, kinds, tmp_path):
    sf.compress(model := built(intermediate_size=40), **settings)
    report = assert_reopens(model, tmp_path, 0.03)
    assert {t.tensor_type.name for t in read(tmp_path)[1].values()} == {"F32", *kinds}
    assert ("down_proj.weight is float16" in str(report)) is ("F16" in kinds)


def test_a_shrunk_model_gets_its_shapes_back(tmp_path):
    model = built()
    sf.shrink(model, 0.5, tiny_models.batches(model, 2, 5, 30), batches=2)
    sf.compress(model, weights="int8")
    assert "old shapes" in str(assert_reopens(model, tmp_path, 0.03))


def test_scaled_frequencies_and_a_window(tmp_path):
    rope = LLAMA3 | {"original_max_position_embeddings": 64, "rope_theta": 500.0}
    report = sf.export(built(hf.MistralForCausalLM, rope_parameters=rope, sliding_window=48), tmp_path, format="gguf")
    fields, tensors = read(tmp_path)
    assert tensors["rope_freqs.weight"].data[[0, -1]].tolist() == pytest.approx([1, 8])
    assert (fields["llama.context_length"], fields["llama.rope.freq_base"]) == (48, 500)
    assert fields["tokenizer.ggml.model"] == "none" and len(report.notes) == 2


def test_the_command_takes_the_tokenizer_along(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{{ messages }}"
    sf.save(built(), tmp_path / "in", tokenizer=tokenizer)
    result = CliRunner().invoke(main, ["export", str(tmp_path / "in"), str(tmp_path / "out"), "--format", "gguf"])
    assert result.exit_code == 0, result.output
    fields = {key.removeprefix("tokenizer.ggml."): value for key, value in read(tmp_path / "out")[0].items()}
    assert fields["tokens"][: len(tokenizer)] == tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    assert fields["merges"] == list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]))
    assert [fields["token_type"][k] for k in (0, 1, 299)] == [3, 1, 5]
    assert (fields["pre"], fields["eos_token_id"], fields["add_bos_token"]) == ("gpt-2", 0, False)
    assert fields["tokenizer.chat_template"] == "{{ messages }}"


def test_pieces_are_scored_in_the_order_of_their_merges(tmp_path):
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{k:02X}>" for k in range(256)), "▁", "a", "b", "▁a", "ab"]
    tokenizer = hf.LlamaTokenizer({p: k for k, p in enumerate(pieces)}, [("a", "b"), ("▁", "a")], add_bos_token=True)
    sf.export(built(), tmp_path, format="gguf", tokenizer=tokenizer)
    fields = {key.removeprefix("tokenizer.ggml."): value for key, value in read(tmp_path)[0].items()}
    assert fields["scores"][263] > fields["scores"][262] > fields["scores"][261]
    assert (fields["model"], fields["token_type"][3], fields["add_space_prefix"]) == ("llama", 6, True)


@pytest.mark.parametrize(
    ("build", "tokenizer", "message"),
    [
        (tiny_models.gpt2, None, "not GPT2LMHeadModel"),
        (lambda: built(hidden_act="gelu"), None, "hidden_act"),
        (lambda: built(rope_parameters={"rope_type": "dynamic", "factor": 2.0}), None, 'rope_type "dynamic"'),
        (lambda: built(vocab_size=20), byte_tokenizer, "more tokens than the model's 20"),
        (built, tiny_models.tokenizer, "no BPE tokenizer"),
        (built, lambda: byte_tokenizer(lowercase=True), "in another way"),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused(build, tokenizer, message, tmp_path):
    with pytest.raises(sf.CheckpointError, match=message):
        sf.export(build(), tmp_path / "out", format="gguf", tokenizer=tokenizer and tokenizer())
    assert not (tmp_path / "out").exists()
