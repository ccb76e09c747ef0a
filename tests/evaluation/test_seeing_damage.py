"""Every figure of quality must be able to show that a model is ruined."""

import copy
import dataclasses
import json
import math

import attrs
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import nn

import sparseframe as sf
import tiny_models
from sparseframe.evaluation.settings import MeasureTable
from sparseframe.model import decoding
from support import mlp


def measures(report):
    return {quality.metric: quality for quality in report.quality}


def run(model, data, pattern=0.9, method="magnitude", gate=None, **keywords):
    pipeline = sf.Pipeline([sf.Prune(pattern, method)], gate=gate)
    pipeline._config = attrs.evolve(pipeline._config, measure=MeasureTable(latency=False))
    return pipeline.run(model, data, **keywords)


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())


@dataclasses.dataclass
class Result:
    given: torch.Tensor
    computed: torch.Tensor


class Wrapped(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.body, self.pack = mlp(), pack

    def forward(self, features):
        return self.pack(features, self.body(features["x"]))


PACKINGS = {
    "added to its input": lambda features, y: features.update(y=y) or features,
    "after its input": lambda features, y: (features["x"], y),
    "after a cast copy": lambda features, y: [features["ids"].float(), features["x"].clone(), y],
    "after a loss and classes": lambda features, y: (y.sum(), y.argmax(-1), y),
    "nested": lambda features, y: {"given": features, "heads": [{"first": y}]},
    "in a dataclass": lambda features, y: Result(features["x"], y),
}


@pytest.mark.parametrize("pack", PACKINGS.values(), ids=PACKINGS)
@torch.no_grad()
def test_what_is_computed_is_compared_and_recovered(pack):
    model, features = Wrapped(pack), {"ids": torch.arange(64).view(-1, 1), "x": torch.randn(64, 24)}
    dense = copy.deepcopy(model)
    found = measures(run(model, [(features,)]))
    expected, damaged = dense.body(features["x"]), model.body(features["x"])
    assert found["output_error"].after == pytest.approx(relative_error(damaged, expected), rel=1e-4)
    assert found["agreement"].after == (damaged.argmax(-1) == expected.argmax(-1)).float().mean()
    report = sf.recover(model, dense, [(features,)], steps=20)
    assert 0 < report.after < report.before and list(features) == ["ids", "x"]


@pytest.mark.parametrize(
    ("pack", "message"),
    [
        (lambda features, y: features, "only what it was given"),
        (lambda features, y: (features["x"].tanh(), y), "does not depend on the weights"),
        (lambda features, y: torch.ones(3, 2), "does not depend on the weights"),
    ],
)
def test_a_measure_that_cannot_fail_is_an_error(pack, message):
    model, data = Wrapped(pack), [({"x": torch.randn(8, 24)},)]
    with pytest.raises(sf.ConfigError, match=message):
        run(model, data, gate={"max_output_error": 0.01})
    dense = copy.deepcopy(model)
    sf.prune(model, 0.9)
    if isinstance(model(*data[0]), tuple):  # recovery compares every tensor
        assert sf.recover(model, dense, data, steps=2).before > 0
        return
    with pytest.raises(sf.ConfigError, match=message):
        sf.recover(model, dense, data, steps=2)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.classes, self.boxes, self.unused = (nn.Linear(24, 8, bias=False) for _ in range(3))

    def forward(self, x):
        return {"logits": self.classes(x), "boxes": self.boxes(x)}


@pytest.mark.parametrize(("layer", "message"), [("boxes", "max_output_error is 0.01"), ("unused", "no output at all")])
def test_damage_outside_the_main_output_does_not_pass(layer, message):
    with pytest.raises(sf.QualityError, match=message):
        sf.Pipeline([sf.Prune(0.9, include=layer)], gate={"max_output_error": 0.01}).run(
            TwoHeads(), [torch.randn(8, 24)]
        )


@pytest.mark.parametrize("form", [dict, lambda features: (features,), lambda features: {"input": features}])
def test_a_sentence_transformer_is_judged_by_its_embeddings(tmp_path, form):
    model, texts = tiny_models.embedder(tmp_path), tiny_models.texts()
    dense, data = copy.deepcopy(model), [form(model.preprocess(texts))]
    with pytest.raises(sf.QualityError) as caught:
        run(model, data, method="wanda", gate={"max_output_error": 0.01})
    found, expected = (each.encode(texts, convert_to_tensor=True) for each in (model, dense))
    quality = caught.value.report.quality[-1]
    assert quality.after == pytest.approx(relative_error(found, expected), rel=1e-3)
    report = sf.recover(model, dense, data, steps=30)
    assert report.after < report.before
    assert relative_error(model.encode(texts, convert_to_tensor=True), expected) < quality.after


def sources(model):
    if model.main_input_name == "input_features":
        return {"input_features": torch.randn(6, 8, 20)}
    return tiny_models.tokenizer()(tiny_models.texts(6), padding=True, return_tensors="pt")


@pytest.mark.parametrize("make", [tiny_models.deep_t5, tiny_models.whisper])
@torch.no_grad()
def test_a_decoder_reads_what_the_dense_model_generates(make, monkeypatch):
    monkeypatch.setattr(decoding, "NEW_TOKENS", 8)
    model = make()
    dense, batch = copy.deepcopy(model), sources(model)
    agreement = measures(run(model, [batch], "2:4", "wanda"))["agreement"]
    hits, end = [], dense.generation_config.eos_token_id
    for row, tokens in enumerate(dense.generate(**batch, max_new_tokens=8, return_dict_in_generate=True).sequences):
        count = [*tokens[1:-1].tolist(), end].index(end) + 1
        inputs = {key: value[row : row + 1] for key, value in batch.items()} | {
            "decoder_input_ids": tokens[None, :count]
        }
        hits += (model(**inputs).logits.argmax(-1) == dense(**inputs).logits.argmax(-1))[0].tolist()
    assert (agreement.count, agreement.after) == (len(hits), pytest.approx(sum(hits) / len(hits)))
    report = sf.recover(model, dense, [batch], steps=12)
    assert report.after < report.before


def test_every_verb_takes_a_plain_batch_for_a_decoder(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "NEW_TOKENS", 4)
    steps = [
        sf.Prune(0.5, "admm", scope="sensitivity"),
        sf.Recover(steps=2),
        sf.SparsifyActivations(0.2),
        sf.Compress(weights="int8", activations="int8", exclude="lm_head"),
    ]
    model = tiny_models.t5()
    report = sf.Pipeline(steps).run(model, [sources(model)], output=tmp_path / "out", html=tmp_path / "page.html")
    assert measures(report)["output_error"].after > 0


@torch.no_grad()
def test_a_masked_language_model_is_judged_on_hidden_tokens():
    model, tokenizer = tiny_models.masked_lm(), tiny_models.tokenizer()
    tokenizer.mask_token = "[UNK]"
    batch = tokenizer(tiny_models.texts(), padding=True, return_tensors="pt")
    seen = []
    model.bert.embeddings.word_embeddings.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    report = run(model, [batch], tokenizer=tokenizer)
    hidden = seen[-1] == tokenizer.mask_token_id
    assert measures(report)["agreement"].count == hidden.sum() == -(-batch["attention_mask"].sum() // 7)
    assert "No token was masked" in str(run(tiny_models.masked_lm(), [batch]))


@pytest.mark.parametrize("more", [[], [sf.Compress()]])
def test_sparsity_that_only_decoding_has_is_measured(more):
    data = tiny_models.batches(dense := tiny_models.llama())
    limited, whole = (
        sf.Pipeline([sf.SparsifyActivations(0.6, max_tokens=count), *more]).run(copy.deepcopy(dense), data)
        for count in (1, None)
    )
    assert measures(limited)["output_error"].after == pytest.approx(measures(whole)["output_error"].after, rel=1e-3)
    torch.testing.assert_close(limited.model(**data[0]).logits, dense(**data[0]).logits, atol=1e-4, rtol=1e-4)


def test_answers_called_label_are_not_dropped():
    batch = tiny_models.batches(model := tiny_models.classifier())[0] | {"label": torch.tensor([0, 1, 1, 0])}
    assert measures(run(model, None, evaluation=[batch]))["accuracy"].count == 4


def test_nan_agrees_with_nothing():
    class Fragile(nn.Sequential):
        def forward(self, x):
            return (super().forward(x).abs() + torch.tensor([9.0, 0])) * self[0].weight.all() / self[0].weight.all()

    found = measures(run(Fragile(nn.Linear(8, 2)), [torch.randn(4, 8)], 0.5))
    assert found["agreement"].after == 0 and math.isnan(found["output_error"].after)


@pytest.mark.parametrize("value", [lambda model: 1.0, "accuracy", {"latency": False}])
def test_a_switch_takes_no_function_or_word(value):
    with pytest.raises(sf.ConfigError, match="measure: expected True or False"):
        sf.Pipeline([sf.Prune(0.5)]).run(mlp(), measure=value)
    with pytest.raises(sf.ConfigError, match="distributed: expected True or False"):
        sf.prune(mlp(), 0.5, "wanda", [torch.randn(4, 24)], distributed=value)


def test_data_that_is_not_read_is_mentioned():
    assert "data was not read" in str(sf.prune(mlp(), 0.5, data=[torch.randn(4, 24)]))


def run_folder(tmp_path, settings, tensors):
    tiny_models.llama().save_pretrained(folder := tmp_path / "model")
    config, weights = folder / "config.json", folder / "model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    save_file(load_file(weights) | tensors, weights, {"format": "pt"})
    (tmp_path / "p.toml").write_text('model.name = "model"\nsteps = [{kind = "prune", pattern = 0.5}]')
    return sf.Pipeline.from_toml(tmp_path / "p.toml").run(measure=False)


LAYER = "model.layers.0.mlp.up_proj"
UNKNOWN = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8"}}
CODES = {f"{LAYER}.weight": torch.ones(48, 32).to(torch.float8_e4m3fn), f"{LAYER}.weight_scale": torch.ones(1)}


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        (UNKNOWN, CODES, f'"modelopt".*{LAYER}.weight_scale'),
        (UNKNOWN, {}, '"modelopt"'),
        ({}, CODES, f"{LAYER}.weight_scale, which LlamaForCausalLM does not use"),
        ({}, {f"{LAYER}.lora_A.weight": torch.ones(2, 32)}, "lora_A"),
    ],
)
def test_codes_are_not_taken_for_weights(tmp_path, settings, tensors, message):
    with pytest.raises(sf.ConfigError, match=message):
        run_folder(tmp_path, settings, tensors)


def test_a_model_that_the_caller_loaded_from_codes_is_refused(tmp_path):
    run_folder(tmp_path, {}, {})
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    model.config.quantization_config = UNKNOWN["quantization_config"]
    with pytest.raises(sf.ConfigError, match="modelopt"):
        sf.Pipeline([sf.Prune(0.5)]).run(model)


def test_other_unused_tensors_are_named(tmp_path):
    assert "also hold value_head.weight" in str(run_folder(tmp_path, {}, {"value_head.weight": torch.ones(1, 32)}))
