"""Fused models against their own dense forward."""

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional

import tiny_models
from layers.fused.blocks import Block, Encoder, assert_close, padding, pair

SIZE = tiny_models.SIZE | {"intermediate_size": 48, "initializer_range": 0.2}
PICTURES = {"image_size": 24, "patch_size": 4}
T5 = {"vocab_size": 16, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 3}
NO_TOKENS = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0)
TEXT = {
    "bert": (hf.BertModel, SIZE),
    "albert": (hf.AlbertModel, SIZE | {"embedding_size": 16}),
    "distilbert": (hf.DistilBertModel, tiny_models.SIZE | {"hidden_dim": 48, "initializer_range": 0.2}),
    "roberta": (hf.RobertaModel, SIZE),
    "mpnet": (hf.MPNetModel, SIZE),
    "modernbert": (hf.ModernBertModel, SIZE | NO_TOKENS | {"local_attention": 8, "cls_token_id": 0, "sep_token_id": 0}),
    "clip": (hf.CLIPTextModel, SIZE | NO_TOKENS | {"eos_token_id": 1}),
    "t5": (hf.T5EncoderModel, T5),
    "flan": (hf.T5EncoderModel, T5 | {"feed_forward_proj": "gated-gelu"}),
    "gpt2": (hf.GPT2Model, tiny_models.SIZE | NO_TOKENS | {"use_cache": False, "initializer_range": 0.2}),
    "llama": (hf.LlamaModel, SIZE | {"num_key_value_heads": 1, "use_cache": False}),
}
VISION = {
    "vit": (hf.ViTModel, SIZE),
    "dinov2": (hf.Dinov2Model, SIZE),
    "dinov2, gated": (hf.Dinov2Model, SIZE | {"use_swiglu_ffn": True}),
    "clip": (hf.CLIPVisionModel, SIZE),
}


def built(kind, settings, attention="sdpa"):
    attention = attention if kind._supports_sdpa else "eager"
    return kind(kind.config_class(**settings, attn_implementation=attention))


def fused_kinds(report):
    return {block.fused for block in report.blocks}


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", TEXT)
@torch.no_grad()
def test_a_text_model_runs_in_one_call_with_padding_on_either_side(family, attention, runs):
    dense, model, report = pair(built(*TEXT[family], attention))
    assert fused_kinds(report) == {"block"}
    assert all(block.skips_padding for block in report.blocks)
    assert type(model) is type(dense)
    for is_real in padding([7]), padding([40, 3, 21]), padding([40, 3, 21], "left"), padding([50, 50]):
        batch = {"input_ids": torch.randint(2, 16, is_real.shape), "attention_mask": is_real.long()}
        runs.clear()
        assert_close(model(**batch)[0][is_real], dense(**batch)[0][is_real])
        assert runs == ([1, 1] if family == "albert" else [2])  # which loops over one block


@pytest.mark.parametrize("family", VISION)
@torch.no_grad()
def test_a_vision_model_runs_in_one_call(family, runs):
    kind, settings = VISION[family]
    dense, model, report = pair(built(kind, settings | PICTURES))
    pictures = torch.randn(3, 3, 24, 24)
    assert_close(model(pictures)[0], dense(pictures)[0])
    assert (fused_kinds(report), runs) == ({"block"}, [2])


@torch.no_grad()
def test_whispers_encoder_is_fused_and_the_mlps_of_its_decoder(runs):
    dense, model, report = pair(tiny_models.whisper())
    batch = {"input_features": torch.randn(2, 8, 20), "decoder_input_ids": torch.randint(2, 16, (2, 9))}
    assert_close(model(**batch).logits, dense(**batch).logits)
    assert [block.fused for block in report.blocks] == ["block", "block", "mlp", "mlp"]
    assert runs == [2, 0, 0]


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("norm_first", [True, False])
@pytest.mark.filterwarnings("ignore:enable_nested_tensor", "ignore:The PyTorch API of nested")
@torch.no_grad()
def test_torchs_own_encoder(batch_first, norm_first, runs):
    layer = nn.TransformerEncoderLayer(32, 4, 48, activation="gelu", batch_first=batch_first, norm_first=norm_first)
    dense, model, report = pair(nn.TransformerEncoder(layer, 2))
    is_real = padding([20, 5, 13])
    x = torch.randn(3, 20, 32)
    causal = torch.ones(20, 20, dtype=torch.bool).triu(1)
    turned = (lambda tensor: tensor) if batch_first else (lambda tensor: tensor.transpose(0, 1))
    for masks in {}, {"src_key_padding_mask": ~is_real}, {"mask": causal}, {"mask": torch.randn(12, 20, 20)}:
        runs.clear()
        with torch.enable_grad():  # torch's own fast path takes a float mask for a bool one
            expected = turned(dense(turned(x), **masks))
        assert_close(turned(model(turned(x), **masks))[is_real], expected[is_real])
        assert runs == [2]
    assert fused_kinds(report) == {"block"}


@torch.no_grad()
def test_a_block_by_itself(runs):
    dense, model, report = pair(Block())
    x = torch.randn(2, 9, 32)
    assert_close(model(x), dense(x))
    assert runs == [1]
    assert "fused 1 block, the model" in str(report)


class Capped(Block):
    def attend(self, q, k, v, mask):
        return (50 * torch.tanh(q @ k.mT / 50)).softmax(-1) @ v


class Windowed(Block):
    """It differs from plain attention only on sequences that are longer than a probe."""

    def attend(self, q, k, v, mask):
        parts = zip(*(each.split(24, 2) for each in (q, k, v)), strict=True)
        return torch.cat([functional.scaled_dot_product_attention(*part) for part in parts], 2)


class Sharpened(Block):
    """So does this one."""

    def attend(self, q, k, v, mask):
        return super().attend(q * (1 + 0.1 * (torch.arange(q.shape[2]) > 30))[:, None], k, v, mask)


class SharpenedByHand(Block):
    def attend(self, q, k, v, mask):
        return (q @ k.mT / 8**0.5 * max(1, q.shape[2] / 32)).softmax(-1) @ v


@pytest.mark.parametrize("kind", [Capped, Windowed, Sharpened, SharpenedByHand])
@torch.no_grad()
def test_with_unknown_attention_the_mlp_is_fused(kind, runs):
    dense, model, report = pair(Encoder([kind(), kind()]))
    x = torch.randn(2, 40, 32)
    assert_close(model(x), dense(x))
    assert runs == [0, 0]
    if kind is Capped:
        assert "fused the MLP of 2 blocks, blocks.0, blocks.1: it computes something" in str(report)


@pytest.mark.parametrize("activation", [functional.mish, functional.relu6, lambda x: functional.gelu(x).clamp(max=50)])
@torch.no_grad()
def test_an_activation_that_only_resembles_a_known_one_is_not_fused(activation, runs):
    dense, model, report = pair(Encoder([Block(activation=activation), Block()]))
    x = torch.randn(2, 20, 32)
    assert_close(model(x), dense(x))
    assert ([block.fused for block in report.blocks], runs) == ([None, "block"], [1])


@torch.no_grad()
def test_a_scale_that_sets_in_at_far_positions(runs):
    settings = SIZE | {"num_key_value_heads": 1, "head_dim": 16, "use_cache": False}
    dense, model, _ = pair(built(hf.Ministral3Model, settings))
    batch = {"input_ids": torch.randint(2, 16, (1, 20)), "position_ids": torch.arange(20)[None] + 17000}
    assert_close(model(**batch)[0], dense(**batch)[0])
    assert runs == [0, 0]


class Recording(Block):
    def __init__(self):
        super().__init__()
        self.queries = []

    def attend(self, q, k, v, mask):
        self.queries.append(q)
        return super().attend(q, k, v, mask)


@torch.no_grad()
def test_a_block_that_adds_to_a_list_gets_the_real_values_and_no_others():
    dense, model, _ = pair(Encoder([Recording()]))
    x = torch.randn(2, 20, 32)
    assert_close(model(x), dense(x))
    assert_close(model.blocks[0].queries, dense.blocks[0].queries)
