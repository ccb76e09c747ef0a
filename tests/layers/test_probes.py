"""The choice of a kernel follows what was timed on the machine. Made-up times stand in for a processor with AMX."""

import copy

import numba
import pytest
from torch import nn

import sparseframe as sf
from sparseframe.layers.low_precision import probes
from support import pruned_linear

INT8 = {"weights": "int8", "activations": "int8"}


@pytest.fixture
def timed(monkeypatch, tmp_path):
    """The kernels that were, on a machine that nothing is known of."""
    found, real = [], probes.seconds

    def seconds(weight, rows):
        found.append(weight.form.kernel)
        assert real(weight, rows) > 0
        return 1e-5 if weight.form.kernel == "dense" else 1e-3

    monkeypatch.setattr(probes, "seconds", seconds)
    monkeypatch.setattr(probes, "_known", {})
    monkeypatch.setattr(sf, "__version__", str(tmp_path))
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return found


def test_dense_is_taken_where_it_wins_and_the_checkpoint_stays_the_same(timed, monkeypatch, tmp_path):
    dense = nn.Sequential(pruned_linear(256, 1100, "90% in 1x4 blocks"))
    layouts = []
    for switch in "01":
        monkeypatch.setenv("SPARSEFRAME_PROBES", switch)
        sf.compress(model := copy.deepcopy(dense), **INT8)
        sf.save(model, tmp_path / switch)
        layouts.append(model[0].layout)
    assert layouts[0] != layouts[1] == "dense"
    assert len({(tmp_path / switch / "sparseframe.safetensors").read_bytes() for switch in "01"}) == 1

    timed.clear()
    probes._known.clear()  # as in a new process
    assert sf.load(tmp_path / "0", dense)[0].layout == "dense" and not timed


def test_small_layers_and_a_lone_kernel_are_not_timed(timed, monkeypatch):
    monkeypatch.setenv("SPARSEFRAME_PROBES", "1")
    sf.compress(nn.Sequential(pruned_linear(64, 512, "2:4"), nn.Linear(512, 512)), **INT8)
    assert not timed
