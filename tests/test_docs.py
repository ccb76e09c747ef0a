"""The examples in the manual work."""

import re
import types
from pathlib import Path

import pytest
import torch

import sparseframe as sf

DOCS = Path(__file__).parent.parent / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def test_the_python_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(blocks("python.md", "python")), names)
    assert [names["loaded"][0].layout, names["report"].model[0].layout] == ["nm", "csr"]


@pytest.mark.parametrize(
    "page", ["masks.md", "paddle.md", "autograd.md", "quality.md", "activations.md", "embeddings.md", "precision.md"]
)
def test_pages_that_assert_for_themselves(page):
    source = "\n".join(blocks(page, "python"))
    assert "assert " in source
    exec(source, {})


def test_the_training_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(blocks("training.md", "python")), names)
    assert names["keeper"].report.sparsity == pytest.approx(0.788, abs=1e-3)
    assert sum(int((~mask).sum()) for mask in names["model"].buffers()) == 0.9 * (32 + 8) * 64


def test_the_plugin_page(registry):
    module = types.ModuleType("my_plugin")
    exec(blocks("plugins.md", "python")[0], vars(module))
    registry.register(module, "mine")
    assert sf.create_mask(torch.arange(4.0), "2:4", "first").tolist() == [True, True, False, False]


def test_the_pipeline_page(tmp_path):
    (tmp_path / "p.toml").write_text(blocks("pipelines.md", "toml")[0])
    assert sf.Pipeline.from_toml(tmp_path / "p.toml").steps == [
        sf.Prune("2:4", "admm", include="*.mlp.*"),
        sf.Recover(minutes=10),
        sf.Compress(),
    ]
