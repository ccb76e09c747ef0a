"""The dense int8 that results are timed against."""

import pytest
import torch

from sparseframe.evaluation import timing
from support import mlp


@pytest.mark.skipif(not timing.onednn_int8_prepack, reason="this torch has no oneDNN")
@torch.no_grad()
def test_it_outlives_torchs_quantized_tensors(monkeypatch):
    monkeypatch.delattr(torch, "qint8", raising=False)
    dense = mlp()
    baseline = timing.with_dynamic_int8(dense)
    assert isinstance(baseline[2], timing.OneDnnInt8Linear)
    for x in torch.randn(3, 5, 24), -torch.rand(1, 24), torch.zeros(2, 24):
        assert 0 < (baseline(x) - dense(x)).norm() < 0.03 * dense(x).norm()
