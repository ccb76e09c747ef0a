"""A plugin's step runs in a pipeline like the built-in ones."""

import json

import attrs
import pytest
import torch
from click.testing import CliRunner

import sparseframe as sf
from sparseframe import testing
from sparseframe.cli import main
from support import mlp, plugin

X = torch.randn(8, 24, generator=torch.Generator().manual_seed(0))
CONTEXTS = []


@attrs.frozen(kw_only=True, repr=False)
class Scaled(sf.Report):
    factor: float

    def __str__(self):
        return f"Scaled by {self.factor}."


@attrs.frozen(kw_only=True)
class Scale(sf.Step):
    kind = "scale"
    needs = "teacher", "evaluation"
    factor: float = 2.0

    def reads_data(self, has_data):
        return True

    def apply(self, model, context):
        CONTEXTS.append(context)
        model[-1].weight.detach().mul_(self.factor)
        return Scaled(factor=self.factor)


def offer(registry, target=Scale):
    CONTEXTS.clear()
    registry.register(plugin(steps=[sf.StepKind(name="scale", summary="", target=target)]), "mine")


def from_toml(folder, steps):
    (folder / "p.toml").write_text(f"steps = [{steps}]\nmeasure.latency = false")
    return sf.Pipeline.from_toml(folder / "p.toml")


def test_it_gets_what_it_needs_and_is_recorded(registry, tmp_path):
    offer(registry)
    model = mlp()
    before = model[-1].weight.detach().clone()
    pipeline = from_toml(tmp_path, '{kind = "mine:scale", factor = 3}')
    report = pipeline.run(model, [X], evaluation=[X, X], output=tmp_path / "out")
    (context,) = CONTEXTS
    assert (len(context.data), len(context.evaluation)) == (1, 2)
    assert torch.equal(context.teacher[-1].weight, before) and torch.equal(model[-1].weight, 3 * before)
    assert report.to_dict()["steps"] == [{"kind": "scale", "factor": 3.0}] and "Scaled by 3.0." in str(report)
    assert sf.Pipeline.from_toml(tmp_path / "out/sparseframe-run-pipeline.toml").steps == [Scale(factor=3)]


def test_a_stopped_run_does_not_repeat_it(registry, tmp_path):
    def stop(stage, *_):
        if stage == "prune":
            raise KeyboardInterrupt

    def run(**keywords):
        torch.manual_seed(0)
        return sf.Pipeline([Scale(), sf.Prune(0.5)]).run(mlp(), [X], output=tmp_path / "out", measure=False, **keywords)

    offer(registry)
    with pytest.raises(KeyboardInterrupt):
        run(progress=stop)
    assert run().steps[0] == Scaled(factor=2) and len(CONTEXTS) == 1


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('{kind = "scale", factr = 1}', r'steps\[0\].factr: unknown key. Did you mean "factor"'),
        ('{kind = "scale", factor = "big"}', "expected a number"),
        ('{kind = "scael"}', 'there is no step "scael". Did you mean "scale"'),
    ],
)
def test_its_keys_are_checked(registry, tmp_path, table, message):
    offer(registry)
    with pytest.raises(sf.ConfigError, match=message):
        from_toml(tmp_path, table)


def test_its_keys_are_listed(registry):
    offer(registry)
    (spec,) = json.loads(CliRunner().invoke(main, ["plugins", "scale", "--json"]).stdout)
    assert spec["options"] == [{"name": "factor", "type": "float", "required": False, "default": 2.0}]


def variant(**members):
    return attrs.frozen(type("Variant", (Scale,), members))


def test_a_step_may_return_nothing():
    report = sf.Pipeline([variant(apply=lambda *_: None)()]).run(mlp(), [X], measure=False)
    assert "Applied the step scale." in str(report)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("prune", {"pattern": "2:4", "method": "wanda"}),
        ("recover", {"steps": 2}),
        ("sparsify_activations", {"pattern": 0.3}),
        ("compress", {"weights": "int8"}),
    ],
)
def test_the_built_in_steps_conform(name, keys):
    assert testing.check_step(name, mlp, X, keys=keys) is None


def test_quantize_conforms():
    assert (
        testing.check_step("quantize", lambda: torch.nn.Sequential(torch.nn.EmbeddingBag(9, 16)), X.long().abs())
        is None
    )


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (dict, "attrs subclass of sparseframe.Step"),
        (variant(kind="other"), 'with kind = "scale"'),
        (variant(needs=["techer"]), 'Did you mean "teacher"'),
        (variant(apply=lambda *_: "done"), "must return None or"),
        (variant(check_model=lambda _, model: model[0].bias.data.zero_()), "must not change the model"),
        (variant(dry_run=lambda _, model, context: sf.compress(model, weights="int8")), "dry_run must give"),
    ],
)
def test_broken_steps_fail_the_check(registry, target, message):
    offer(registry, target)
    with pytest.raises(sf.PluginError, match=message):
        testing.check_step("scale", mlp, X)


@attrs.frozen(kw_only=True, repr=False)
class Counted(sf.Report):
    model: torch.nn.Module
    layers: int
    batches: torch.Tensor

    def __str__(self):
        return "Counted."


@attrs.frozen(kw_only=True)
class Caching(Scale):
    replaces_layers = True

    def apply(self, model, context):
        if context.folder is not None:
            context.folder.mkdir(parents=True)  # which fails if a dry run has been there
            (context.folder / "work").touch()
        return Counted(model=model, layers=2, batches=torch.tensor(len(context.evaluation)))


def test_a_dry_run_has_evaluation_data_and_no_folder(registry, tmp_path):
    offer(registry, Caching)
    pipeline = sf.Pipeline([Caching()])
    assert "scale: changes layers" in str(pipeline.dry_run(mlp(), [X], evaluation=[X, X]))
    report = pipeline.run(mlp(), [X], evaluation=[X, X], output=tmp_path / "out", measure=False)
    assert report.to_dict()["steps"] == [{"kind": "scale", "layers": 2, "batches": 2}]
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    testing.check_step("scale", mlp, X)


def test_a_subclass_may_still_override_rehearse():
    class Idle(sf.Prune):
        def rehearse(self, model, context):
            return None

    assert {weight.sparsity for weight in sf.Pipeline([Idle(0.5)]).dry_run(mlp()).weights} == {0}
