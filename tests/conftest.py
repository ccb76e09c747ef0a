import pytest
import torch

import sparseframe as sf
from sparseframe.model import patching, savers


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def few_bootstrap_samples(monkeypatch):
    monkeypatch.setattr("sparseframe.evaluation.bootstrap._MOST_SAMPLES", 10)
    monkeypatch.setattr("sparseframe.evaluation.bootstrap._FEWEST_SAMPLES", 10)


@pytest.fixture
def registry():
    """The default registry, made anew for this test so that it can register plugins."""
    sf.default_registry.cache_clear()
    yield sf.default_registry()
    sf.default_registry.cache_clear()


@pytest.fixture
def libraries_restored(monkeypatch):
    """After this test, it is as if sparseframe.hf had not been imported."""
    from transformers import PreTrainedModel

    wrapped = patching._wrapped
    monkeypatch.setattr(PreTrainedModel, "from_pretrained", vars(PreTrainedModel)["from_pretrained"])
    monkeypatch.setattr(savers, "checkpoint_writers", [])
    yield
    wrapped -= {each for each in wrapped if each[1] == "from_pretrained"}


@pytest.fixture
def threads():
    """Sets torch's thread count for this test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
