"""sparseframe.testing passes every built-in, and fails plugins that are broken on purpose."""

import attrs
import pytest
import torch
from torch import nn

import sparseframe as sf
from sparseframe import testing
from support import plugin


def bags():
    return nn.Sequential(nn.EmbeddingBag(50, 32), nn.Linear(32, 4))


def check_rewrite(name):
    testing.check_quantization_rewrite(name, bags, torch.arange(12).view(4, 3))


KINDS = {
    sf.MaskAlgorithm: ("mask_algorithms", testing.check_mask_algorithm),
    sf.Checker: ("checkers", testing.check_checker),
    sf.Pruner: ("pruners", testing.check_pruner),
    sf.Scorer: ("scorers", testing.check_scorer),
    sf.LayoutHandler: ("layout_handlers", testing.check_layout),
    sf.ActivationStrategy: ("activation_sparsifiers", testing.check_activation_sparsifier),
    sf.QuantizationRewrite: ("quantization_rewrites", check_rewrite),
}
BUILT_IN = {f"{kind.kind} {name}": (kind, name) for kind in KINDS for name in sf.default_registry().offers(kind)}


@pytest.mark.parametrize(("kind", "name"), BUILT_IN.values(), ids=BUILT_IN)
def test_every_built_in_conforms(kind, name):
    state = torch.get_rng_state()
    assert KINDS[kind][1](name) is None
    assert torch.equal(torch.get_rng_state(), state)


def fails(registry, kind, message, **fields):
    hook, check = KINDS[kind]
    registry.register(plugin(**{hook: [kind(name="broken", summary="", **fields)]}), "sample")
    with pytest.raises(sf.PluginError, match=f'the {kind.kind} "broken" .*{message}'):
        check("broken")


def best(scores, pattern):
    return sf.create_mask(scores.double().clamp(max=50).exp(), pattern)


def refuse(*_):
    raise sf.PatternError("not today")


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (lambda s, p: torch.ones_like(s, dtype=torch.bool), "non-zeros"),
        (lambda s, p: torch.zeros_like(s, dtype=torch.bool), "keep about what"),
        (lambda s, p: best(-s, p), "prefer higher"),
        (lambda s, p: best(torch.rand(s.shape), p), "same mask"),
        (lambda s, p: best(s.add_(1), p), "not change the scores"),
        (lambda s, p: best(s.reshape(-1, p.m), p).view(s.shape), r"shape \[7, 10\]"),
        (lambda s, p: best(s + 1e-3 * torch.arange(s.shape[1]), p) | (s == 1), "equal scores"),
        (refuse, "refuses every case: not today"),
    ],
)
def test_broken_mask_algorithms(registry, target, message):
    fails(registry, sf.MaskAlgorithm, message, target=target, checker="1d")


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (lambda kept, p: None, "refuse a dense tensor"),
        (lambda kept, p: "no", "pass a tensor of zeros"),
        (lambda kept, p: False, "None or a sentence"),
        (lambda kept, p: "too many" if kept[0, : p.m].sum() > p.n else None, "last M x M block"),
    ],
)
def test_broken_checkers(registry, target, message):
    fails(registry, sf.Checker, message, target=target)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (lambda w, s, p, select: (w, sf.create_mask(w, p)), "that select returns"),
        (lambda w, s, p, select: (w.mul_(2), select(w.abs(), p)), "change neither"),
        (lambda w, s, p, select: (w, select(-w.abs(), p)), "as well as chance"),
        (lambda w, s, p, select: (w + 1e-3 * torch.randn_like(w), select(w.abs(), p)), "same weights"),
        (lambda w, s, p, select: (w, select(w.abs() / w.abs().sum(1, keepdim=True), p)), "weights are zero"),
    ],
)
def test_broken_pruners(registry, target, message):
    fails(registry, sf.Pruner, message, target=target)


class Pairs(sf.Layout):
    def pack(self, weight):
        rows, columns = weight.indices()
        return sf.PackedWeight(shape=tuple(weight.shape), values=weight.values(), indices={"r": rows, "c": columns})

    def unpack(self, packed):
        return packed.indices["r"], packed.indices["c"]

    def check(self, packed):
        for index, size in zip(self.unpack(packed), packed.shape, strict=True):
            if index.shape != packed.values.shape or ((index < 0) | (index >= size)).any():
                raise sf.TensorError("bad indices")


class Rounding(Pairs):
    def pack(self, weight):
        return attrs.evolve(super().pack(weight), values=weight.values().bfloat16().float())


class Trusting(Pairs):
    def check(self, packed):
        pass


class WithoutBias(Pairs):
    def prepare_forward(self, packed):
        def forward(x, values, bias, y):
            weight = torch.zeros(packed.shape).index_put_(self.unpack(packed), values)
            y.view(-1).copy_((x.view(-1, packed.shape[1]) @ weight.T).flatten())

        return forward


@pytest.mark.parametrize(
    ("target", "message"), [(Rounding, "give back the weight"), (Trusting, "cut short"), (WithoutBias, "its output")]
)
def test_broken_layouts(registry, target, message):
    fails(registry, sf.LayoutHandler, message, target=target)


def rule(apply):
    return type("Rule", (sf.InputRule,), {"apply": lambda self, x, pattern, state: apply(x, pattern.sparsity)})


def smallest(x, share):
    return x.abs().argsort(-1).argsort(-1) < share * x.shape[-1]


@pytest.mark.parametrize(
    ("apply", "message"),
    [
        (lambda x, share: x.clone(), "about 30% zeros"),
        (lambda x, share: x.masked_fill(smallest(x, share), 0) / (1 - share), "only make zeros"),
        (lambda x, share: x.masked_fill(x.abs() < x.abs().mean() * 1.5 * share, 0), "NaN in one token"),
    ],
)
def test_broken_activation_sparsifiers(registry, apply, message):
    fails(registry, sf.ActivationStrategy, message, target=rule(apply))


def spoiling(self, model, chosen, run):
    model[1].bias.zero_()
    return self.sound.quantize(model, chosen, run)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ({"quantize": spoiling}, "must not change the model"),
        ({"install": lambda self, model, weights: model}, "install must put"),
        ({"restore": lambda self, shape, dtype, tensors: None}, "restore must raise TensorError"),
    ],
)
def test_broken_rewrites(registry, method, message):
    sound = registry.get(sf.QuantizationRewrite, "embedding_bag").bind()(8)
    methods = {name: staticmethod(getattr(sound, name)) for name in ("find", "quantize", "install", "restore")}
    broken = type("Broken", (sf.Rewrite,), {"sound": sound} | methods | method)
    fails(registry, sf.QuantizationRewrite, message, target=lambda bits: broken())


@pytest.mark.parametrize(("needed", "message"), [(sf.PLUGIN_API_VERSION + 1, "upgrade"), ("1", "whole number")])
def test_a_plugin_for_another_api_is_refused(registry, needed, message):
    module = plugin(layout_handlers=[sf.LayoutHandler(name="pairs", summary="", target=Pairs)])
    module.SPARSEFRAME_PLUGIN_API = needed
    with pytest.raises(sf.PluginError, match=message):
        registry.register(module, "sample")
    module.SPARSEFRAME_PLUGIN_API = sf.PLUGIN_API_VERSION
    registry.register(module, "sample")
    testing.check_layout("pairs")
