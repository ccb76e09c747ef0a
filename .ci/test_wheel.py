"""What .ci/wheel asks of an installation without extras."""

import importlib.util
import json
import sys
from importlib.resources import files
from pathlib import Path

from click.testing import CliRunner

import sparseframe as sf
from sparseframe.cli import main


def test_it_is_the_installed_package_and_is_typed():
    assert Path(sf.__file__).is_relative_to(sys.prefix)
    assert files("sparseframe").joinpath("py.typed").is_file()
    assert {plugin.status for plugin in sf.default_registry().plugins.values()} == {"loaded"}


def test_the_main_job_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text("from torch import nn\ndef build(): return nn.Sequential(nn.Linear(768, 768))")
    assert CliRunner().invoke(main, ["init", "mine:build"]).exit_code == 0
    report = json.loads(CliRunner().invoke(main, ["run", "pipeline.toml", "--html", "r.html", "--json"]).stdout)
    assert report["saved"]["weight_bytes"] < 0.55 * report["saved"]["dense_bytes"]
    assert report["steps"][1]["layers"][0]["layout"] == "nm"
    assert "768 x 768" in Path("r.html").read_text()


def test_a_missing_extra_is_named(tmp_path):
    assert importlib.util.find_spec("transformers") is None
    result = CliRunner().invoke(main, ["init", "distilbert/distilgpt2", "-o", str(tmp_path / "p.toml")])
    assert result.exit_code == 1
    assert '"hf" extra' in result.stderr
