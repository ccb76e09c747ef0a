import pytest


@pytest.fixture
def untimed(monkeypatch):
    monkeypatch.setattr("sparseframe.evaluation.measurement.Measurement.latency", lambda *_: None)
