"""transformers and sentence-transformers open checkpoints and write them, once sparseframe.hf is imported."""

import copy
import json
import re
import shutil
from pathlib import Path

import datasets
import huggingface_hub
import pytest
import torch
import transformers as hf
from sentence_transformers import CrossEncoder, SentenceTransformer

import sparseframe as sf
import tiny_models
from sparseframe.checkpoint import library_loading, library_saving
from sparseframe.layers.fused.fusing import stacks_of
from sparseframe.model import patching, savers
from sparseframe.model.reports import no_progress
from sparseframe.pipeline.bench import bench_folder
from support import run_script

TEXTS = tiny_models.texts(8)
INPUTS = tiny_models.tokenizer()(TEXTS, padding=True, return_tensors="pt")
COMMITS = "a" * 40, "b" * 40


@pytest.fixture
def imported(monkeypatch):
    """What the import does, for one test."""
    monkeypatch.setattr(patching, "_wrapped", {each for each in patching._wrapped if each[1] != "from_pretrained"})
    monkeypatch.setattr(hf.PreTrainedModel, "from_pretrained", vars(hf.PreTrainedModel)["from_pretrained"])
    monkeypatch.setattr(savers, "checkpoint_writers", [])
    library_loading.install()
    library_saving.install()


def compressed(model):
    sf.prune(model, "2:4")
    sf.compress(model, weights="int8", activations="int8")
    return model


@pytest.fixture
def classifier(tmp_path):
    model = compressed(tiny_models.classifier())
    sf.save(model, tmp_path / "a", tokenizer=tiny_models.tokenizer())
    return model


@pytest.fixture
def embedder(tmp_path):
    model = tiny_models.embedder(tmp_path / "source", prompts={"query": "good "})
    model.prompts["document"] = "the "
    dense = copy.deepcopy(model)
    sf.prune(model, "2:4", method="admm", data=TEXTS)
    sf.recover(model, dense, datasets.Dataset.from_dict({"text": TEXTS}), steps=2)
    sf.compress(model, weights="int8", activations="int8", data=iter(TEXTS))
    sf.save(model, tmp_path / "a")
    return model


@torch.no_grad()
def logits(model):
    return model(**INPUTS).logits


def embeddings(model):
    return torch.cat([encode(TEXTS, convert_to_tensor=True) for encode in (model.encode_query, model.encode_document)])


def test_without_the_import_they_name_it(classifier, tmp_path):
    folder = str(tmp_path / "a")
    openers = hf.AutoModel.from_pretrained, hf.BertForMaskedLM.from_pretrained, SentenceTransformer, CrossEncoder
    for opener in *openers, lambda folder: hf.pipeline("text-classification", folder):
        with pytest.raises(ValueError, match=r"import sparseframe\.hf"):
            opener(folder)


def test_transformers_opens_it_fused_and_writes_it(classifier, imported, tmp_path):
    model = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "a", dtype="auto", device_map="auto")
    assert stacks_of(model) and not model.training and torch.equal(logits(model), logits(classifier))
    served = hf.pipeline("text-classification", str(tmp_path / "a"), function_to_apply="none")
    assert served(TEXTS[0])[0]["score"] == pytest.approx(float(logits(classifier)[0].max()), abs=1e-4)
    served.save_pretrained(tmp_path / "b")
    assert torch.equal(logits(sf.load(tmp_path / "b")), logits(classifier))
    assert not list(tmp_path.glob("b/model*"))


def test_it_never_invents_weights(classifier, imported, tmp_path):
    base = hf.AutoModel.from_pretrained(tmp_path / "a")
    with torch.no_grad():
        assert type(base) is hf.BertModel and torch.equal(base(**INPUTS)[0], classifier.bert(**INPUTS)[0])
    for cls, settings, message in [
        (hf.AutoModelForTokenClassification, {}, "would have random weights"),
        (
            hf.AutoModelForSequenceClassification,
            {"num_labels": 3, "ignore_mismatched_sizes": True},
            r"\[3, 32\] in the",
        ),
        (hf.AutoModelForSequenceClassification, {"variant": "fp16"}, "cannot be opened with variant"),
    ]:
        with pytest.raises(sf.SparseframeError, match=message):
            cls.from_pretrained(tmp_path / "a", **settings)


def test_the_callers_settings_count(classifier, imported, tmp_path):
    model = hf.BertForSequenceClassification.from_pretrained(
        tmp_path / "a", id2label={0: "no", 1: "yes"}, attn_implementation="eager", dtype=torch.float64, fuse=False
    )
    assert (model.config.id2label[1], model.config._attn_implementation) == ("yes", "eager") and not stacks_of(model)
    assert logits(model).dtype == torch.float64


def test_other_models_and_trainers_keep_their_files(imported, tmp_path):
    model = tiny_models.classifier()
    model.save_pretrained(tmp_path / "dense")
    sf.prune(model, 0.5)
    model.save_pretrained(tmp_path / "trainer", state_dict=None)
    sf.export(model, tmp_path / "export")
    for name in "dense", "trainer", "export":
        assert (tmp_path / name / "model.safetensors").is_file()
    assert torch.equal(logits(hf.BertForSequenceClassification.from_pretrained(tmp_path / "export")), logits(model))


def test_dense_weights_that_were_saved_over_it_are_what_opens(classifier, imported, tmp_path):
    later = tiny_models.classifier()
    later.save_pretrained(tmp_path / "a")
    assert torch.equal(logits(hf.BertForSequenceClassification.from_pretrained(tmp_path / "a")), logits(later))


def test_the_import_alone_makes_a_pruned_model_save_its_masks(tmp_path):
    source = """
        import sys, sparseframe as sf, sparseframe.hf, tiny_models
        model = tiny_models.classifier()
        sf.prune(model, 0.5)
        model.save_pretrained(sys.argv[1])
        print(bool(sf.check_masks(type(model).from_pretrained(sys.argv[1]))))
    """
    assert run_script(source, tmp_path) == "True" and (tmp_path / "sparseframe.json").is_file()


@torch.no_grad()
def test_parts_of_a_model_open_and_save(imported, tmp_path):
    inputs = {key: INPUTS[key] for key in ("input_ids", "attention_mask")}
    for whole, cls, part in (
        (tiny_models.masked_lm(), hf.BertModel, "bert"),
        (tiny_models.t5(), hf.T5EncoderModel, "encoder"),
    ):
        sf.prune(whole, 0.5)
        whole.save_pretrained(tmp_path / part)
        cls.from_pretrained(tmp_path / part).save_pretrained(tmp_path / part / "part")
        for opened in cls.from_pretrained(tmp_path / part / "part"), sf.load(tmp_path / part / "part"):
            assert torch.equal(opened(**inputs)[0], getattr(whole, part)(**inputs)[0])


def test_an_embedder_keeps_its_modules_and_prompts(embedder, tmp_path):
    loaded = sf.load(tmp_path / "a")
    assert type(loaded) is SentenceTransformer and loaded.max_seq_length == 6 and stacks_of(loaded)
    assert torch.equal(embeddings(loaded), embeddings(embedder))
    timed = bench_folder(
        tmp_path / "a",
        batch_size=2,
        sequence_length=5,
        threads=None,
        seconds=0,
        factory=None,
        inputs=None,
        progress=no_progress,
    )
    assert timed.shape == (2, 5)
    with pytest.raises(ValueError, match=r"import sparseframe\.hf"):
        SentenceTransformer(str(tmp_path / "a"))


def test_sentence_transformers_opens_it_and_writes_it(embedder, imported, tmp_path):
    opened = SentenceTransformer(str(tmp_path / "a"), device="cpu")
    assert stacks_of(opened) and torch.equal(embeddings(opened), embeddings(embedder))
    for _ in range(2):
        opened.save(str(tmp_path / "b"))
    assert torch.equal(embeddings(sf.load(tmp_path / "b")), embeddings(embedder))
    hf.AutoModel.from_pretrained(tmp_path / "a").save_pretrained(tmp_path / "c")
    tiny_models.tokenizer().save_pretrained(tmp_path / "c")
    bare = SentenceTransformer(str(tmp_path / "c"), device="cpu")
    torch.testing.assert_close(embeddings(bare), embeddings(embedder), atol=0.05, rtol=0)  # its last layer is dense


def test_a_cross_encoder(imported, tmp_path):
    for part in tiny_models.bert("ForSequenceClassification", num_labels=1), tiny_models.tokenizer():
        part.save_pretrained(tmp_path / "source")
    model = CrossEncoder(str(tmp_path / "source"), device="cpu")
    pairs = list(zip(TEXTS, TEXTS[::-1], strict=True))
    with pytest.raises(sf.ConfigError, match="row 1 is no pair"):
        sf.prune(model, "2:4", method="wanda", data=TEXTS)
    sf.prune(model, "2:4", method="wanda", data=pairs)
    sf.compress(model, weights="int8")
    model.save_pretrained(str(tmp_path / "a"))
    sf.save(model.transformers_model, tmp_path / "b", tokenizer=model.tokenizer)
    for opened in sf.load(tmp_path / "a"), *(CrossEncoder(str(tmp_path / name), device="cpu") for name in "ab"):
        assert stacks_of(opened) and (opened.predict(pairs) == model.predict(pairs)).all()


def test_format_6(imported, tmp_path):
    folder = shutil.copytree(Path(__file__).parent.with_name("checkpoints") / "version_6", tmp_path / "copy")
    expected = torch.tensor(json.loads((folder / "expected.json").read_text()))
    for model in sf.load(folder), SentenceTransformer(str(folder), device="cpu"):
        torch.testing.assert_close(
            model.encode_query(["a dull plot"], convert_to_tensor=True), expected, atol=1e-4, rtol=0
        )


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """`hub(folder, commit, branch)` puts a folder into an offline cache, as "owner/model"."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    (repository := tmp_path / "cache/models--owner--model/refs").mkdir(parents=True)

    def publish(folder, commit, branch):
        shutil.copytree(folder, repository.with_name("snapshots") / commit)
        (repository / branch).write_text(commit)

    return publish


def test_a_name_and_a_revision(classifier, imported, hub, tmp_path):
    other = compressed(tiny_models.classifier())
    sf.save(other, tmp_path / "b")
    hub(tmp_path / "a", COMMITS[0], "main")
    hub(tmp_path / "b", COMMITS[1], "next")
    for opener in sf.load, hf.AutoModelForSequenceClassification.from_pretrained:
        assert torch.equal(logits(opener("owner/model")), logits(classifier))
        assert torch.equal(logits(opener("owner/model", revision="next")), logits(other))
    with pytest.raises(sf.CheckpointError, match="no such folder, so the hub was tried"):
        sf.load("owner/gone")
    with pytest.raises(sf.ConfigError, match="revision goes with a name"):
        sf.load(tmp_path / "a", revision="main")


def test_a_run_records_its_commit_and_writes_a_card_that_opens_it(imported, hub, tmp_path, monkeypatch):
    monkeypatch.setattr("sparseframe.evaluation.measurement._TIMING_SECONDS", 0)
    for commit, branch, labels in (COMMITS[0], "main", 2), (COMMITS[1], "next", 3):
        for part in tiny_models.bert("ForSequenceClassification", num_labels=labels), tiny_models.tokenizer():
            part.save_pretrained(tmp_path / branch)
        hub(tmp_path / branch, commit, branch)
    (tmp_path / "<b>|[a].csv").write_text("text,label\ngood film,2\nbad plot,0")
    (tmp_path / "p.toml").write_text("""
        model = { name = "owner/model", revision = "next" }
        data.evaluation = "<b>|[a].csv"
        steps = [{ kind = "prune", pattern = "2:4" }]
        output.path = "out"
    """)
    report = sf.Pipeline.from_toml(tmp_path / "p.toml").run()
    card = (tmp_path / "out/README.md").read_text()
    assert report.commit == COMMITS[1] and COMMITS[1] in (tmp_path / "out/sparseframe-run-pipeline.toml").read_text()
    assert huggingface_hub.ModelCard(card).data.base_model == "owner/model" and str(tmp_path) not in card
    assert all(f"| {name} | {before} | {after} |" in card for name, before, after, _ in report.rows())
    assert "| accuracy" in card and "| latency" in card and r"\<b\>\|\[a\].csv" in card
    monkeypatch.chdir(tmp_path / "out")
    exec(re.search("```python\n(.*?)```", card, re.DOTALL)[1].replace("import sparseframe.hf", ""), names := {})
    assert torch.equal(logits(names["model"]), logits(report.model)) and names["tokenizer"].pad_token == "[PAD]"


def test_a_readme_of_the_users_stays(classifier, tmp_path):
    assert "have not been measured" in (tmp_path / "a/README.md").read_text()
    (tmp_path / "a/README.md").write_text("mine")
    report = sf.Pipeline([sf.Quantize()]).run(classifier, output=tmp_path / "a", measure=False)
    assert (tmp_path / "a/README.md").read_text() == "mine" and "README.md is your own" in str(report)
