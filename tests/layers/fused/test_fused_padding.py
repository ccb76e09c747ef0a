"""Padding is skipped only where no result depends on it."""

import pytest
import torch
import transformers as hf

from layers.fused.blocks import Block, Encoder, assert_close, padding, pair
from layers.fused.test_fused_families import NO_TOKENS, SIZE, T5, built

READS_PADDING = {
    "pools the last position": (hf.SiglipTextModel, SIZE | NO_TOKENS),
    "convolves": (hf.CanineModel, SIZE | {"num_hash_buckets": 64, "max_position_embeddings": 64}),
    "scores the positions": (hf.BertForQuestionAnswering, SIZE),
}
LEAVES_PADDING = {
    "pools the first position": (hf.RobertaForSequenceClassification, SIZE),
    "pools the last token": (hf.GPT2ForSequenceClassification, SIZE | NO_TOKENS | {"use_cache": False}),
    "tags the tokens": (hf.BertForTokenClassification, SIZE),
    "has a decoder": (hf.T5ForConditionalGeneration, T5),
}


def padded_batch():
    is_real = padding([24, 7, 15])
    return {"input_ids": torch.randint(2, 16, is_real.shape) * is_real, "attention_mask": is_real.long()}


@pytest.mark.parametrize("case", READS_PADDING)
@torch.no_grad()
def test_a_model_that_reads_its_padding_gets_it_computed(case, runs):
    dense, model, report = pair(built(*READS_PADDING[case]))
    batch = padded_batch()
    for found, expected in zip(model(**batch).values(), dense(**batch).values(), strict=True):
        read = batch["attention_mask"].bool() if found.dim() == 3 else ...
        assert_close(found[read], expected[read])
    assert 2 in runs
    assert not report.blocks[0].skips_padding


@pytest.mark.parametrize("case", LEAVES_PADDING)
def test_a_head_that_leaves_the_padding_alone_has_it_skipped(case):
    report = pair(built(*LEAVES_PADDING[case]))[2]
    assert report.blocks[0].skips_padding
    assert "outputs at padded positions are zeros" in str(report)


@torch.no_grad()
def test_a_model_that_cannot_be_probed_gets_its_padding_computed(runs):
    convolutions = {"conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embeddings": 8}
    dense, model, _ = pair(built(hf.Wav2Vec2ForCTC, SIZE | convolutions | {"add_adapter": True}))
    batch = {"input_values": torch.randn(2, 800), "attention_mask": padding([800, 350]).long()}
    assert_close(model(**batch).logits, dense(**batch).logits)
    assert runs == [2]


@pytest.mark.parametrize(("sequences", "leading"), [(3, ()), (1, ()), (3, (1, 1))])
@torch.no_grad()
def test_a_mask_that_all_sequences_share_is_no_padding(sequences, leading, runs):
    dense, model, _ = pair(Encoder([Block(), Block()]))
    x = torch.randn(sequences, 24, 32)
    sees_context = (torch.arange(24) < 16).repeat(*leading, 24, 1)
    assert_close(model(x, sees_context), dense(x, sees_context))
    assert runs == [2]
