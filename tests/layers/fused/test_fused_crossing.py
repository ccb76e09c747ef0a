"""Decoders with cross-attention, against their own dense forward."""

import pytest
import torch
import transformers as hf

import sparseframe as sf
from layers.fused.blocks import assert_close, padding, pair
from layers.fused.test_fused_decoder import ONE_CALL, assert_near, layered_copy, replays, without_gradients  # noqa: F401

TOKENS = {"vocab_size": 16, "pad_token_id": 0, "eos_token_id": None, "decoder_start_token_id": 1}
T5 = TOKENS | {"d_model": 32, "d_kv": 12, "d_ff": 48, "num_layers": 2, "num_heads": 3}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
BART = TOKENS | {"d_model": 32, "bos_token_id": 1, "init_std": 0.2, "forced_eos_token_id": None}
BART |= {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads")}
BART |= {"encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
WHISPER = {"num_mel_bins": 8, "max_source_positions": 21, "max_target_positions": 40, "begin_suppress_tokens": None}
FAMILIES = {
    "t5": (hf.T5ForConditionalGeneration, T5),
    "flan, eager": (
        hf.T5ForConditionalGeneration,
        T5 | {"feed_forward_proj": "gated-gelu", "attn_implementation": "eager"},
    ),
    "whisper": (hf.WhisperForConditionalGeneration, BART | WHISPER),
    "bart": (hf.BartForConditionalGeneration, BART),
}


def built(family):
    kind, settings = FAMILIES[family]
    return kind(kind.config_class(**settings))


def sources(family, *lengths):
    if family == "whisper":
        return {"input_features": torch.randn(len(lengths), 8, 42), "attention_mask": torch.ones(len(lengths), 42)}
    is_real = padding(lengths)
    return {"input_ids": torch.randint(2, 16, is_real.shape) * is_real, "attention_mask": is_real.long()}


def logits(model, batch, **options):
    options |= {"max_new_tokens": 18, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(hf.GenerationMixin.generate(model, **batch, **options).logits)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_token_after_the_first_takes_one_call(family, replays, threads):  # noqa: F811
    dense, model, report = pair(built(family))
    assert ONE_CALL in str(report)
    for count, lengths, beams in (1, [5], 1), (2, [19, 3], 1), (2, [4, 9], 2):
        threads(count)
        replays.clear()
        batch = sources(family, *lengths)
        assert_close(logits(model, batch, num_beams=beams), logits(dense, batch, num_beams=beams))
        assert replays == [(len(lengths) * beams, 1)] * 17


@pytest.mark.parametrize("family", ["t5", "whisper"])
def test_int4_a_checkpoint_and_several_tokens_at_once(family, replays, tmp_path):  # noqa: F811
    sf.save(pair(built(family), weights="int4")[1], tmp_path)
    model, batch, tokens = sf.load(tmp_path), sources(family, 6, 9), torch.randint(16, (2, 24))
    results = []
    for each in model, layered_copy(model):
        encoded = each.get_encoder()(**batch)
        given = {"encoder_outputs": encoded, "attention_mask": batch["attention_mask"]}
        cache = each(**given, decoder_input_ids=tokens[:, :3]).cache
        results.append(each(**given, decoder_input_ids=tokens[:, 3:], cache=cache))
        assert results[-1].cache is cache and results[-1].encoder_last_hidden_state is encoded[0]
    assert_near(*(each.logits for each in results))
    assert replays == [(2, 16), (2, 5)] and list(results[0]) == list(results[1])


def test_a_hook_or_a_change_in_the_decoder_takes_effect():
    dense, model, _ = pair(built("t5"))
    batch = sources("t5", 5)
    logits(model, batch)
    for each in model, dense:
        each.decoder.block[0].layer[0].SelfAttention.relative_attention_bias.weight.mul_(-3)
    assert_close(logits(model, batch), logits(dense, batch))
    for each in model, dense:
        each.decoder.block[1].layer[1].register_forward_hook(lambda module, args, out: (-out[0], *out[1:]))
    assert_close(logits(model, batch), logits(dense, batch))


def test_a_source_that_is_all_padding_is_left_to_the_model(replays):  # noqa: F811
    dense, model, _ = pair(built("t5"))
    batch = sources("t5", 5, 0)
    assert_close(logits(model, batch)[:, 0], logits(dense, batch)[:, 0])
    assert not replays
