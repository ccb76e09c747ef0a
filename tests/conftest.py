import gc
import os

import pytest
import torch

import sparseframe as sf

os.environ["SPARSEFRAME_PROBES"] = "0"  # no test may depend on a timing


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """The search collects garbage at each step, and the libraries have a million objects to look through."""
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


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
def threads():
    """Sets torch's thread count for this test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
