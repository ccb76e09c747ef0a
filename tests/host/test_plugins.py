import ast
import re
import sys

import attrs
import pytest
import torch

import sparseframe as sf
from sparseframe import kernels
from support import TESTS, assert_linear, install_plugin, mlp, plugin, pruned_linear, run_script, snapshot

ROOT = TESTS.parent

HEALTHY = """
@sf.hookimpl
def sparseframe_mask_algorithms():
    yield sf.MaskAlgorithm(name="{name}", summary="Keep the first.", checker="1d", target=__name__ + ":select")

def select(scores, pattern):
    import torch
    return (torch.arange(scores.shape[1]) % pattern.m < pattern.n).expand_as(scores)
"""
FIRST = HEALTHY.format(name="first")
PARTIAL = HEALTHY.format(name="partial")
BROKEN = {
    "import": ("import no_such_module", "No module named"),
    "exit": ("raise SystemExit('bye')", "bye"),
    "hook raises": (PARTIAL + "@sf.hookimpl\ndef sparseframe_pruners():\n    yield 1 / 0", "ZeroDivisionError"),
    "misspelt": (PARTIAL + "@sf.hookimpl\ndef sparseframe_pruner(): ...", 'Did you mean "sparseframe_pruners"'),
    "wrong kind": (PARTIAL + "@sf.hookimpl\ndef sparseframe_pruners():\n    yield 'x'", "must yield Pruner"),
    "default argument": (PARTIAL + "@sf.hookimpl\ndef sparseframe_pruners(n=2): ...", "takes no arguments"),
    "argument": (PARTIAL + "@sf.hookimpl\ndef sparseframe_pruners(n): ...", "sparseframe_pruners"),
    "unmarked": (PARTIAL.replace("@sf.hookimpl", ""), "offers nothing"),
    "bad name": (HEALTHY.format(name="Not OK"), "must match"),
}


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    sf.default_registry.cache_clear()
    yield tmp_path
    sf.default_registry.cache_clear()
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)


def test_an_installed_algorithm_composes_with_the_built_in_pruner(site):
    install_plugin(site, "acme", "acme", FIRST)
    model = mlp()
    sf.prune(model, "1:4", algorithm="first")
    assert model[0].weight_mask[7].tolist() == [True, False, False, False] * 6


@pytest.mark.parametrize(("source", "cause"), BROKEN.values(), ids=BROKEN)
def test_a_broken_plugin_is_contained(site, source, cause):
    install_plugin(site, "aaa_broken", "broken", source)
    install_plugin(site, "healthy", "healthy", FIRST)
    with pytest.warns(sf.PluginWarning, match=f'"broken".*{cause}') as caught:
        for _ in range(2):
            assert sf.create_mask(torch.arange(4.0), "1:4", "first").tolist() == [True, False, False, False]
    assert len(caught) == 1
    with pytest.raises(sf.PluginError, match=r'no mask algorithm "partial".*"broken" is broken'):
        sf.create_mask(torch.ones(4), "1:4", "partial")
    with pytest.raises(sf.PluginError, match=cause):
        sf.Registry.from_entry_points(strict=True)


def test_a_clash_fails_when_used_and_can_be_settled(site, monkeypatch):
    install_plugin(site, "acme", "acme", HEALTHY.format(name="1d"))
    weight = torch.arange(4.0)
    assert sf.create_mask(weight, 0.75).tolist() == [False, False, False, True]
    with pytest.raises(sf.PluginError, match=r'"masks:1d" \(sparseframe .*\) and "acme:1d" \(acme 1.0\)'):
        sf.create_mask(weight, "1:4")
    assert sf.create_mask(weight, "1:4", "acme:1d")[0]
    assert sf.create_mask(weight, "1:4", "masks:1d")[3]
    monkeypatch.setenv("SPARSEFRAME_DISABLE_PLUGINS", "acme")
    sf.default_registry.cache_clear()
    assert sf.create_mask(weight, "1:4")[3]


def test_two_plugins_with_one_entry_point_name_both_load(site):
    install_plugin(site, "acme", "masks", FIRST)
    offers = list(sf.default_registry().offers(sf.MaskAlgorithm))
    assert (offers[0], offers[-1]) == ("masks:1d", "acme.masks:first")


def test_built_ins_have_no_way_in_but_their_entry_points(site, monkeypatch):
    monkeypatch.setenv("SPARSEFRAME_DISABLE_PLUGINS", "pruners")
    with pytest.raises(sf.PluginError, match=r'no pruner "magnitude".*"pruners" is disabled'):
        sf.prune(mlp(), "2:4")


def test_disabling_an_unknown_plugin_warns():
    with pytest.warns(sf.PluginWarning, match='Did you mean "masks"'):
        sf.Registry.from_entry_points(disable=["mask"])


def test_every_hook_registers():
    common = {"name": "x", "summary": "", "target": print}
    specs = {
        "mask_algorithms": sf.MaskAlgorithm(**common, checker="1d"),
        "checkers": sf.Checker(**common),
        "pruners": sf.Pruner(**common),
        "layout_handlers": sf.LayoutHandler(**common),
        "activation_sparsifiers": sf.ActivationStrategy(**common),
        "quantization_rewrites": sf.QuantizationRewrite(**common),
    }
    registry = sf.Registry()
    registry.register(plugin(**{hook: [spec] for hook, spec in specs.items()}), "all")
    assert all(registry.get(type(spec), "x") is spec for spec in specs.values())


def test_options_are_checked_and_reach_the_target(registry):
    @attrs.frozen
    class Options:
        scale: float = 1.0

    def scaled(weight, statistics, pattern, select, scale):
        return weight * scale, select(weight.abs(), pattern)

    registry.register(plugin(pruners=[sf.Pruner(name="scaled", summary="", target=scaled, options=Options)]), "test")
    layer = pruned_linear(4, 8, "2:4")
    expected = layer.weight * 3
    sf.prune(layer, "2:4", "scaled", options={"scale": 3})
    assert torch.equal(layer.weight, expected)
    with pytest.raises(sf.ConfigError, match=r"options\.scale: expected a number"):
        sf.prune(layer, "2:4", "scaled", options={"scale": "3"})


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (lambda scores, pattern: scores >= 0, "breaks the pattern"),
        (lambda scores, pattern: scores * 0, "must return a bool mask"),
        ("no_such_module:select", "cannot load no_such_module:select"),
    ],
)
def test_a_bad_algorithm_is_caught_before_the_model_changes(registry, target, message):
    spec = sf.MaskAlgorithm(name="bad", summary="", checker="1d", target=target)
    registry.register(plugin(mask_algorithms=[spec]), "test")
    model = mlp()
    before = snapshot(model)
    with pytest.raises(sf.PluginError, match=message):
        sf.prune(model, "2:4", algorithm="bad")
    assert snapshot(model) == before


class Pairs(sf.Layout):
    def pack(self, weight):
        return sf.PackedWeight(shape=weight.shape, values=weight.values(), indices={"pairs": weight.indices()})

    def unpack(self, packed):
        return packed.indices["pairs"].unbind()

    def check(self, packed):
        if (packed.indices["pairs"] < 0).any():
            raise sf.TensorError("negative")


def test_a_layout_of_three_methods_runs_saves_and_loads(registry, tmp_path):
    registry.register(plugin(layout_handlers=[sf.LayoutHandler(name="pairs", summary="", target=Pairs)]), "test")
    dense = pruned_linear(9, 12, 0.5)
    sf.save(sf.SparseLinear.from_dense(dense, "pairs"), tmp_path)
    layer = sf.load(tmp_path, model=torch.nn.Linear(12, 9))
    assert layer.layout == "pairs"
    assert_linear(layer, dense, torch.randn(3, 12))


class Failing(Pairs):
    def cost(self, packed, rows):
        raise RuntimeError("oops")


@pytest.mark.parametrize("target", ["gone:Layout", sf.Layout, Failing])
def test_a_broken_layout_does_not_stop_the_automatic_choice(registry, target):
    registry.register(plugin(layout_handlers=[sf.LayoutHandler(name="bad", summary="", target=target)]), "test")
    with pytest.warns(sf.PluginWarning, match='the layout ".*bad"'):
        assert sf.SparseLinear.from_dense(pruned_linear(768, 768, "2:4")).layout == "nm"


@pytest.mark.parametrize("arguments", [["--help"], ["run", "--help"], ["plugins"], ["plugins", "--json"]])
def test_listing_imports_neither_torch_nor_numba(arguments):
    source = """
        import sys
        from sparseframe.cli import main
        main(sys.argv[1:], standalone_mode=False)
        print(sorted({"torch", "numba", "numpy"} & set(sys.modules)))
    """
    assert run_script(source, *arguments).endswith("[]")


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                yield from ((getattr(node, "module", alias.name), alias.name) for alias in node.names)


def test_the_host_imports_no_plugin_and_plugins_import_only_public_names():
    assert not [module for module, _ in imports("sparseframe") if module.startswith("sparseframe_")]
    used = {(module, name) for module, name in imports("plugins") if module.partition(".")[0] == "sparseframe"}
    modules = {("sparseframe", "sparseframe"), ("sparseframe.kernels", "sparseframe.kernels")}
    assert used <= modules | {("sparseframe.kernels", name) for name in kernels.__all__}
    source = "".join(path.read_text() for path in (ROOT / "plugins").rglob("*.py"))
    assert set(re.findall(r"\bsk\.(\w+)", source)) <= set(kernels.__all__)
    assert set(re.findall(r"\bsf\.(\w+)", source)) <= set(sf.__all__)


def test_every_exported_name_exists():
    assert all(hasattr(sf, name) for name in sf.__all__)
