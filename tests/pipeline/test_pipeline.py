import copy
import json
import math

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

import sparseframe as sf
import tiny_models
from sparseframe.evaluation import measurement
from sparseframe.evaluation.timing import OneDnnLinear, with_onednn
from support import mlp, snapshot

STEPS = '[[steps]]\nkind = "prune"\npattern = "2:4"\n[[steps]]\nkind = "compress"\nlayout = "nm"\n'
SENTENCES = [
    "the film is good",
    "bad plot",
    "a very dull cast and a bad film",
    "great",
    "not good",
    "the cast was great",
]


@pytest.fixture(autouse=True)
def brief_timing(monkeypatch):
    monkeypatch.setattr(measurement, "_TIMING_SECONDS", 0)


def run(folder, tables, model=None, tokenizer=True):
    if model is not None:
        model.save_pretrained(folder / "model")
        if tokenizer:
            tiny_models.tokenizer().save_pretrained(folder / "model")
        tables = 'model.name = "model"\n' + tables
    (folder / "p.toml").write_text(f"{tables}\n{STEPS}")
    return sf.Pipeline.from_toml(folder / "p.toml").run()


def metrics(report):
    return {quality.metric: quality for quality in report.quality}


@pytest.mark.parametrize("labels", [["0", "1"], ["negative", "Positive"], ["0.0", "1.0"]])
def test_a_classifier_from_a_folder_to_a_checkpoint(tmp_path, labels):
    model, tokenizer = tiny_models.classifier(), tiny_models.tokenizer()
    rows = [f"{text}\t{labels[k % 2]}" for k, text in enumerate(SENTENCES)]
    (tmp_path / "dev.tsv").write_text("\n".join(["text\tlabel", *rows]))
    report = run(tmp_path, 'data.evaluation = "dev.tsv"\noutput = {path = "out", export = "plain"}', model)
    loaded = sf.load(tmp_path / "out")

    def predictions(m):
        return torch.cat([m(**tokenizer(text, return_tensors="pt")).logits.argmax(-1) for text in SENTENCES])

    before, after = predictions(model), predictions(loaded)
    accuracy = metrics(report)["accuracy"]
    assert [accuracy.before, accuracy.after] == [int((p == torch.arange(6) % 2).sum()) / 6 for p in (before, after)]
    assert metrics(report)["agreement"].after == int((before == after).sum()) / 6
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode("good film") == [2, 4]
    assert torch.equal(predictions(type(model).from_pretrained(tmp_path / "plain")), after)
    assert report.latency.shape == (4, 128)
    assert report.latency.fastest_dense_ms <= report.latency.before_ms
    assert report.saved.weight_bytes == (tmp_path / "out/sparseframe.safetensors").stat().st_size
    for row in "sparsity", "bytes in memory", "bytes on disk", "accuracy", "latency", "fastest dense":
        assert f"\n{row}  " in str(report)
    assert [step["kind"] for step in json.loads(json.dumps(report.to_dict()))["steps"]] == ["prune", "compress"]


def test_perplexity_equals_the_models_own_loss(tmp_path):
    model, text = tiny_models.gpt2(), "\n".join(SENTENCES * 3)
    (tmp_path / "test.txt").write_text(text)
    report = run(tmp_path, 'data = {evaluation = "test.txt", max_length = 16, evaluation_limit = 3}', model)
    windows = torch.tensor(tiny_models.tokenizer().encode(text)[:48]).view(3, 16)
    perplexity = metrics(report)["perplexity"]
    assert perplexity.count == 45
    assert perplexity.before == pytest.approx(math.exp(model(windows, labels=windows).loss.item()), rel=1e-4)
    assert perplexity.after == pytest.approx(math.exp(report.model(windows, labels=windows).loss.item()), rel=1e-4)


@pytest.mark.parametrize(
    ("family", "tokenizer", "data"),
    [
        ("masked_lm", True, "built-in sample sentences"),
        ("t5", True, "built-in sample sentences"),
        ("llama", False, "random tokens"),
        ("vit", False, "random inputs"),
    ],
)
def test_without_data_the_measure_is_agreement(tmp_path, family, tokenizer, data):
    model = getattr(tiny_models, family)()
    report = run(tmp_path, "", model, tokenizer)
    assert type(report.model) is type(model)
    assert (report.quality[0].metric, report.quality[0].data) == ("agreement", data)
    assert metrics(report)["output_error"].after > 0
    assert report.latency.after_ms > 0
    assert "Nothing was saved" in str(report)


def test_a_checkpoint_can_be_the_source(tmp_path):
    run(tmp_path, 'output.path = "first"', tiny_models.gpt2())
    (tmp_path / "p.toml").write_text('model.name = "first"\noutput.path = "second"\n[[steps]]\nkind = "compress"')
    report = sf.Pipeline.from_toml(tmp_path / "p.toml").run()
    assert metrics(report)["output_error"].after == 0
    assert (tmp_path / "second/tokenizer.json").exists()


def test_a_bfloat16_model_is_loaded_as_float32_and_the_report_says_so(tmp_path):
    report = run(tmp_path, "", tiny_models.llama().bfloat16())
    assert report.model.dtype == torch.float32
    assert "stored as bfloat16" in str(report)


def test_a_factory_beside_the_file_with_tensor_data(tmp_path):
    (tmp_path / "my_factory.py").write_text(
        "import torch, support\ndef make():\n    torch.manual_seed(1)\n    return support.mlp()"
    )
    torch.manual_seed(1)
    model, x = mlp(), torch.randn(40, 24)
    save_file({"x": x, "label": model(x).argmax(-1)}, tmp_path / "dev.safetensors")
    report = run(
        tmp_path, 'model.factory = "my_factory:make"\ndata.evaluation = "dev.safetensors"\noutput.path = "out"'
    )
    hits = sf.load(tmp_path / "out", model=mlp())(x).argmax(-1) == model(x).argmax(-1)
    assert (metrics(report)["accuracy"].before, metrics(report)["accuracy"].after) == (1, int(hits.sum()) / 40)


def test_from_python_with_a_generator_of_batches():
    model, x = mlp().append(nn.Dropout()), torch.randn(30, 24)
    dense = copy.deepcopy(model).eval()
    report = sf.Pipeline([sf.Prune(0.5), sf.Compress(layout="csr")]).run(model, data=iter(x.split(10)))
    assert report.model is model
    assert model.training
    change = (model.eval()(x) - dense(x)).norm() / dense(x).norm()
    assert metrics(report)["output_error"].after == pytest.approx(change.item(), rel=1e-4)


def test_inputs_that_cannot_be_guessed_are_reported():
    report = sf.Pipeline([sf.Prune(0.5)]).run(nn.Sequential(nn.Conv2d(3, 2, 3), nn.Flatten(), nn.Linear(8, 4)))
    assert (report.quality, report.latency) == ((), None)
    assert "not measured" in str(report)


@pytest.mark.parametrize(
    ("steps", "arguments", "message"),
    [
        ([sf.Compress(exclude="nothing")], {}, r"steps\[1\]: exclude"),
        ([sf.Compress(layout="nothing")], {}, r"steps\[1\].layout"),
        ([], {"data": [torch.ones(2, 7)]}, "data: the model fails on it"),
        ([], {"data": torch.ones(2, 24)}, "put it in a list"),
        ([], {"data": []}, "no batch"),
        (
            [],
            {"evaluation": [{"input": torch.ones(1, 24), "labels": torch.tensor([k])} for k in (4, 5)]},
            "from 0 to 4",
        ),
    ],
)
def test_what_can_be_known_is_refused_before_the_first_step(steps, arguments, message):
    model = mlp()
    before = snapshot(model)
    with pytest.raises(sf.SparseframeError, match=message):
        sf.Pipeline([sf.Prune("2:4"), *steps]).run(model, **arguments)
    assert snapshot(model) == before


def test_an_unknown_label_names_its_line(tmp_path):
    (tmp_path / "dev.csv").write_text("text,label\ngood,1\nbad,negativ\n")
    with pytest.raises(sf.ConfigError, match=r'dev\.csv: line 3: "negativ" is not a class'):
        run(tmp_path, 'data.evaluation = "dev.csv"', tiny_models.classifier())


def test_a_class_that_would_have_random_weights_is_refused(tmp_path):
    with pytest.raises(sf.ConfigError, match=r"has no weights for .*classifier"):
        run(tmp_path, 'model.architecture = "BertForTokenClassification"', tiny_models.masked_lm())


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_the_dense_rival_computes_the_same_on_onednn():
    model, tokens = tiny_models.gpt2(), torch.tensor([[2, 3, 4]])
    before = snapshot(model)
    with torch.no_grad():
        baseline = with_onednn(model, lambda m: m(tokens))
        torch.testing.assert_close(baseline(tokens).logits, model(tokens).logits)
    assert sum(isinstance(module, OneDnnLinear) for module in baseline.modules()) == 9
    assert snapshot(model) == before


def test_two_factories_of_the_same_name(tmp_path):
    for size in 8, 12:
        folder = tmp_path / str(size)
        folder.mkdir()
        (folder / "namesake.py").write_text(f"from torch import nn\nmake = lambda: nn.Sequential(nn.Linear({size}, 4))")
        assert run(folder, 'model.factory = "namesake:make"').model[0].in_features == size


def test_the_source_is_never_an_output(tmp_path):
    sf.export(tiny_models.gpt2(), tmp_path / "source")
    with pytest.raises(sf.ConfigError, match="different folders"):
        run(tmp_path, 'model.name = "source"\noutput.export = "source"')


def test_labels_of_a_language_model_subclass_and_of_an_encoder_decoder():
    class Mine(transformers.GPT2LMHeadModel):
        pass

    batch = {"input_ids": torch.tensor([[2, 5, 7, 3]]), "labels": torch.tensor([[2, 5, 7, 3]])}
    for model, metric, count in (Mine(tiny_models.gpt2().config), "perplexity", 3), (tiny_models.t5(), "accuracy", 4):
        quality = sf.Pipeline([sf.Prune(0.5)]).run(model, evaluation=[batch]).quality[0]
        assert (quality.metric, quality.count) == (metric, count)


def test_a_model_that_writes_to_its_input():
    model = nn.Sequential(nn.ELU(inplace=True), nn.Linear(8, 8))
    report = sf.Pipeline([sf.Prune(0)]).run(model, data=[torch.randn(4, 8)])
    assert metrics(report)["output_error"].after == 0
