"""init, run's flags, export and plugins NAME, as a user types them."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest
import torch
import transformers
from click.testing import CliRunner
from safetensors.torch import load_file, save_file

import sparseframe as sf
import tiny_models
from sparseframe.cli import main
from support import mlp, run_script

PIPELINE = """
model.factory = "support:mlp"
measure.latency = false
output.path = "out"

[[steps]]
kind = "prune"
pattern = "2:4"
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command(*arguments, status=0):
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == status, result.output
    return result.stderr if status else result.stdout


def pretrained(make, folder="tiny"):
    make().save_pretrained(folder)
    tiny_models.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("model", ["support:mlp", "support:Mixed", "classifier", "gpt2", "resnet"])
def test_init_writes_a_pipeline_that_runs(model):
    name = model if ":" in model else pretrained(getattr(tiny_models, model), "my model")
    assert "sparseframe run sub/p.toml" in command("init", name, "-o", "sub/p.toml")
    report = json.loads(command("run", "sub/p.toml", "--json", "--set", "measure.latency=false"))
    assert report["steps"][0]["sparsity"] == pytest.approx(0.5, abs=0.02)
    assert Path(report["saved"]["path"]).parent == Path("sub/out").absolute()


def test_init_keeps_paths_as_they_were_typed(tmp_path):
    Path("a.txt").write_text("a good film\n")
    model = (tmp_path / pretrained(tiny_models.classifier)).as_posix()
    command("init", model, "--calibration", str(tmp_path / "a.txt"), "--evaluation", "a.txt", "-o", "deep/down/p.toml")
    written = tomllib.loads(Path("deep/down/p.toml").read_text())
    assert written["model"]["name"] == model
    assert written["data"] == {"calibration": (tmp_path / "a.txt").as_posix(), "evaluation": "../../a.txt"}


def test_init_with_data_calibrates_and_recovers():
    Path("a.csv").write_text("review,label\n" + "a good film,positive\nthe plot is dull,negative\n" * 4)
    name = pretrained(tiny_models.classifier)
    assert 'no column "text"' in command("init", name, "--calibration", "a.csv", status=1)
    command("init", name, "--calibration", "a.csv", "--evaluation", "a.csv", "--text-column", "review")
    assert sf.Pipeline.from_toml("pipeline.toml").steps == [
        sf.Prune("2:4", "admm"),
        sf.Recover(minutes=5),
        sf.Compress(weights="int8", activations="int8"),
    ]
    assert "accuracy" in command("run", "pipeline.toml", "--set", 'steps[1]={kind="recover", steps=2}')


def test_init_overwrites_nothing_and_writes_nothing_at_an_error():
    assert "no folder" in command("init", "./absent", status=1)
    assert not Path("pipeline.toml").exists()
    Path("pipeline.toml").write_text("mine")
    assert "exists" in command("init", "support:mlp", status=1)
    assert Path("pipeline.toml").read_text() == "mine"


@pytest.mark.parametrize(
    ("change", "sparsity"),
    [("steps.0.pattern=0.9", 0.9), ("steps[0].pattern = 75%", 0.75), ("steps.0.pattern=1:4", 0.75), ("seed=3", 0.5)],
)
def test_set(change, sparsity):
    Path("p.toml").write_text(PIPELINE)
    report = json.loads(command("run", "p.toml", "--json", "--set", change, "--set", r"output.path=new\test"))
    assert report["steps"][0]["sparsity"] == pytest.approx(sparsity)
    assert Path("new/test/sparseframe.json").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("seed", "key=value"),
        ("steps.1.pattern=0.5", "list of 1, numbered from 0"),
        ("steps.pattern=0.5", r"as in steps[0]"),
        ("ouput.path=x", 'Did you mean "output"'),
        ("output.path.x=1", "not a table"),
        ("steps.0.include=[a]", "need quotes"),
        ("seed=-1", "seed"),
    ],
)
def test_a_bad_set_names_the_cause(change, message):
    Path("p.toml").write_text(PIPELINE)
    assert message in command("run", "p.toml", "--set", change, status=1)


@pytest.mark.parametrize("compress", [sf.Compress(layout="csr"), sf.Compress(weights="int8")])
def test_a_dry_run_foretells_the_bytes_and_changes_nothing(compress):
    model = tiny_models.classifier()
    data, before = tiny_models.batches(model), {key: t.clone() for key, t in model.state_dict().items()}
    pipeline = sf.Pipeline([sf.Prune(0.8, "admm"), sf.Recover(steps=2), compress, sf.Quantize()])
    expected = pipeline.dry_run(model, data)
    torch.testing.assert_close(dict(model.state_dict()), before, atol=0, rtol=0)
    pipeline.run(model, data, output="out", measure=False)
    written = load_file("out/sparseframe.safetensors")
    assert expected.weight_bytes == pytest.approx(sum(tensor.nbytes for tensor in written.values()), rel=0.01)
    query = next(weight for weight in expected.weights if weight.name.endswith("0.attention.self.query.weight"))
    assert query.sparsity == pytest.approx(0.8, abs=0.01)
    assert query.bytes == pytest.approx(sum(t.nbytes for k, t in written.items() if k.startswith(query.name)), rel=0.02)


def test_the_dry_run_flag_lists_layers_and_writes_nothing():
    Path("p.toml").write_text(PIPELINE)
    lines = command("run", "p.toml", "--dry-run", "--html", "r.html").splitlines()
    assert lines[1].split() == ["0.weight", "40", "x", "24", "2:4", "dense,", "float32", "50.0%", "2.0", "kB"]
    assert [path.name for path in Path().iterdir()] == ["p.toml"]
    assert "nothing" in command("run", "p.toml", "--dry-run", "--set", "steps.0.include=nothing", status=1)


def weights(folder):
    return Path(folder, "sparseframe.safetensors").read_bytes()


def test_a_seed_repeats_a_run_and_so_does_the_recorded_pipeline():
    Path("a").mkdir()
    save_file({"x": torch.randn(64, 24)}, "a/x.safetensors")
    Path("a/own_model.py").write_text("from support import mlp")
    Path("a/p.toml").write_text(PIPELINE + 'method = "admm"\n[[steps]]\nkind = "recover"\nsteps = 3')
    changes = "--set", "data.calibration=x.safetensors", "--set", "model.factory=own_model:mlp"
    state = torch.get_rng_state()
    for folder, seed in ("one", 1), ("again", 1), ("other", 2):
        command("run", "a/p.toml", *changes, "--set", f"seed={seed}", "--set", f"output.path={folder}")
    assert weights("a/one") == weights("a/again") != weights("a/other")
    assert torch.equal(torch.get_rng_state(), state)

    records = {path.name.removeprefix("sparseframe-run-"): path.read_text() for path in Path("a/one").glob("*-run-*")}
    resolved = tomllib.loads(records["pipeline.toml"])
    assert (resolved["seed"], resolved["steps"][0]["scope"], resolved["data"]["max_length"]) == (1, "layer", 512)
    assert resolved["steps"][0]["options"]
    assert json.loads(records["versions.json"])["torch"] == torch.__version__
    assert [step["kind"] for step in json.loads(records["report.json"])["steps"]] == ["prune", "recover"]
    assert not any(str(Path.cwd()) in text for text in records.values())

    shutil.move("a", "moved")
    command("run", "moved/one/sparseframe-run-pipeline.toml", "--set", "output.path=../replayed")
    assert weights("moved/replayed") == weights("moved/one")


def test_a_record_does_not_outlive_its_weights():
    sf.Pipeline([sf.Prune({"0": "2:4", "2": "62.5% in 2x2 blocks", "4": 1 / 3})]).run(
        mlp(), output="out", measure=False
    )
    recorded = sf.Pipeline.from_toml("out/sparseframe-run-pipeline.toml").steps[0].pattern
    assert recorded == {"0": sf.NM(2, 4), "2": sf.Blocks(0.625, (2, 2)), "4": sf.Unstructured(1 / 3)}
    sf.save(mlp(), "out")
    assert sorted(path.name for path in Path("out").iterdir()) == [
        "README.md",
        "sparseframe.json",
        "sparseframe.safetensors",
    ]


@pytest.mark.parametrize("make", [tiny_models.classifier, tiny_models.gpt2])
def test_an_export_loads_in_plain_transformers_with_2_of_4_along_the_reduced_axis(make):
    model, ids = make(), torch.tensor([[2, 3, 4]])
    sf.Pipeline([sf.Prune("2:4"), sf.Compress(layout="nm")]).run(
        model, tokenizer=tiny_models.tokenizer(), output="out", measure=False
    )
    command("export", "out", "plain")
    plain = getattr(transformers, type(model).__name__).from_pretrained("plain")
    torch.testing.assert_close(plain(ids).logits, model(ids).logits, atol=1e-4, rtol=1e-4)
    assert transformers.AutoTokenizer.from_pretrained("plain").encode("good film") == [2, 4]
    for name in (name for name, layer in model.named_modules() if isinstance(layer, sf.SparseLinear)):
        layer = plain.get_submodule(name)
        inputs_last = layer.weight if isinstance(layer, torch.nn.Linear) else layer.weight.T
        assert (inputs_last.reshape(-1, 4).count_nonzero(1) == 2).all()
    assert command("check", "plain", "--pattern", "2:4").splitlines()[-1].startswith("OK")


def test_exporting_another_model_needs_its_factory():
    sf.prune(model := mlp(), "2:4")
    sf.save(model, "out")
    assert "--factory" in command("export", "out", "plain", status=1)
    assert "cannot share a folder" in command("export", "out", "out", "--factory", "support:mlp", status=1)
    command("export", "out", "plain", "--factory", "support:mlp")
    torch.testing.assert_close(load_file("plain/model.safetensors"), dict(model.state_dict()))


def test_plugins_shows_the_options_of_a_name():
    (spec,) = json.loads(command("plugins", "embedding_bag", "--json"))
    assert {option["name"]: option["default"] for option in spec["options"]}["search"] is False
    assert "prune_rows" in command("plugins", "embedding_bag")
    assert [spec["kind"] for spec in json.loads(command("plugins", "1d", "--json"))].count("checker") == 1
    assert 'Did you mean "admm"' in command("plugins", "adm", status=1)
    script = "import sys, sparseframe.cli as c; c.main(['plugins', 'admm'], standalone_mode=False); print(*sys.modules)"
    assert "torch" not in run_script(script).split()


@pytest.mark.parametrize(
    ("labels", "expected"), [("1 1 2 3", 0.5), ("1.0 1.0 2.0 3.0", 0.5), ("0 1 1 2", 0.25), ("0 1 2 3", None)]
)
def test_classes_whose_names_are_numbers(labels, expected):
    def always_one_star():
        model = type(tiny := tiny_models.classifier())(
            type(tiny.config)(**tiny_models.SIZE, id2label=dict(enumerate("123")))
        )
        model.classifier.bias.data[0] = 100
        return model

    Path("a.csv").write_text("text,label\n" + "".join(f"good film,{label}\n" for label in labels.split()))
    command("init", pretrained(always_one_star), "--evaluation", "a.csv", status=int(expected is None))
    if expected is not None:
        quality = json.loads(command("run", "pipeline.toml", "--json", "--set", "measure.latency=false"))["quality"]
        assert next(each["before"] for each in quality if each["metric"] == "accuracy") == expected


def test_a_file_in_the_way_is_found_before_the_work():
    Path("out").mkdir()
    Path("out/tokenizer.json").write_text("mine")
    model = tiny_models.classifier()
    with pytest.raises(sf.CheckpointError, match=r"overwrite tokenizer\.json"):
        sf.Pipeline([sf.Prune("2:4")]).run(model, tokenizer=tiny_models.tokenizer(), output="out")
    assert sf.calculate_density(model.bert.encoder.layer[0].output.dense.weight) == 1
