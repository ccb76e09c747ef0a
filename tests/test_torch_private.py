"""Private names of torch stay in one module, and the main job works without any of them."""

import re

import pytest

from support import TESTS, run_script

SOURCES = [path for folder in ("sparseframe", "plugins") for path in (TESTS.parent / folder).rglob("*.py")]


def test_no_other_module_uses_them():
    private = re.compile(
        r"(?<![\"\w])(torch|nn|Tensor|forward_ad)(\.\w+)*\._[a-zA-Z]|from torch\S* import _|\._version\b"
    )
    users = {path.name for path in SOURCES if private.search(path.read_text())}
    assert users == {"torch_private.py"}


def test_the_fallbacks_give_the_same_results(tmp_path):
    source = """
        import copy, pkgutil, sys, torch
        from torch import nn

        if sys.argv[2] == "without":
            real = pkgutil.resolve_name

            def resolve(name):
                if name.startswith("torch") and ("._" in name or ":_" in name):
                    raise AttributeError(name)
                return real(name)

            pkgutil.resolve_name = resolve

        import sparseframe as sf
        from sparseframe import torch_private
        from support import mlp

        assert (torch_private.tensor_without_memory is None) == (sys.argv[2] == "without")
        torch.manual_seed(0)
        x = torch.randn(2, 40, 24)
        model = copy.deepcopy(dense := mlp())
        sf.prune(model, "2:4", "admm", [x])
        sf.recover(model, dense, [x], steps=4)
        sf.compress(model, layout="nm", include="0")
        sf.compress(model, weights="int8", include="2")
        sf.save(model, sys.argv[1])
        model = sf.load(sys.argv[1], mlp())
        model(x).sum().backward()
        with torch.no_grad():
            print(*(float(each.norm()) for each in (model(x), model[0].weight, model[0].values.grad)))
    """
    results = [[*map(float, run_script(source, tmp_path / how, how).split())] for how in ("with", "without")]
    assert results[1] == pytest.approx(results[0], rel=1e-4)
