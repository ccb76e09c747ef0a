import copy
import math
import pickle

import pytest
import torch
import transformers
from torch import nn

import sparseframe as sf
import tiny_models
from sparseframe.model.commit import commit
from support import actions, mlp, plugin, snapshot


def test_kept_weights_are_unchanged_and_the_rest_are_zero():
    model = mlp()
    before = copy.deepcopy(model)
    report = sf.prune(model, "2:4")
    for k in 0, 2, 4:
        groups = before[k].weight.detach().view(-1, 4)
        expected = groups.scatter(1, groups.abs().topk(2, largest=False).indices, 0).view_as(before[k].weight)
        assert torch.equal(model[k].weight, expected)
        assert torch.equal(model[k].weight_mask, expected != 0)
    assert report.sparsity == 0.5
    assert report.model_sparsity == pytest.approx(1200 / 2445)


def test_the_summary_gives_real_bytes_and_promises_nothing():
    report = sf.prune(nn.Linear(512, 512), 0.9)
    assert report.model_bytes == 512 * 512 * 5 + 512 * 4
    assert "neither smaller nor faster" in str(report)


def test_masks_follow_copies_and_stay_out_of_the_state_dict():
    model = mlp()
    sf.prune(model, 0.5)
    mlp().load_state_dict(model.state_dict(), strict=True)
    for counterpart in copy.deepcopy(model).double(), pickle.loads(pickle.dumps(model)):
        assert counterpart[0].weight_mask.dtype == torch.bool
        assert torch.equal(counterpart[0].weight_mask, model[0].weight_mask)


def test_pruning_again_gives_the_same_mask():
    model, masks = mlp(), []
    for _ in range(4):
        sf.prune(model, 0.5)
        masks.append(model[0].weight_mask)
    assert all(torch.equal(mask, masks[0]) for mask in masks)


def test_infinity_at_a_masked_place_becomes_zero():
    layer = nn.Linear(4, 1)
    layer.weight.data.fill_(math.inf)
    sf.prune(layer, "2:4")
    assert layer.weight.tolist() == [[math.inf, math.inf, 0, 0]]


def test_a_model_made_in_inference_mode():
    with torch.inference_mode():
        model = mlp()
    assert sf.prune(model, "2:4").sparsity == 0.5


def test_layers_are_chosen_by_type_and_every_skip_has_a_reason():
    class Odd(nn.Linear):
        pass

    model = nn.ModuleDict({
        "table": nn.Embedding(9, 8),
        "conv": nn.ConvTranspose2d(8, 8, 3, groups=2),
        "strange name": Odd(8, 8),
        "narrow": nn.Linear(2, 8),
        "normed": nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
        "lazy": nn.LazyLinear(8),
        "classifier": nn.Linear(8, 2),
    })  # fmt: skip
    report = sf.prune(model, "2:4")
    skipped = actions(report, "skipped")
    assert list(actions(report, "pruned")) == ["strange name"]
    reasons = {"table": "embedding", "conv": "with groups", "narrow": "too few", "normed": "parametrization"}
    for name, reason in (reasons | {"lazy": "no values", "classifier": "output head"}).items():
        assert reason in skipped[name]


def test_gpt2_is_grouped_along_its_inputs_and_its_tied_head_left_alone():
    model = tiny_models.gpt2()
    report = sf.prune(model, "2:4")
    weight = model.transformer.h[0].mlp.c_fc.weight
    assert weight.shape == (32, 128)
    assert ((weight != 0).view(8, 4, 128).sum(1) == 2).all()
    assert len(actions(report, "pruned")) == 8
    assert sf.calculate_density(model.lm_head.weight) == 1


def test_a_tied_head_that_is_asked_for_shares_one_mask():
    model = tiny_models.gpt2()
    report = sf.prune(model, "2:4", include=["lm_head"])
    assert model.lm_head.weight is model.transformer.wte.weight
    assert model.lm_head.weight_mask is model.transformer.wte.weight_mask
    assert "shared with transformer.wte" in actions(report, "pruned")["lm_head"]


def test_excluding_one_side_of_a_tie_protects_the_weight():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight = model[0].weight
    assert "tied to 1" in actions(sf.prune(model, "2:4", exclude=["1"]), "skipped")["0"]
    assert sf.calculate_density(model[1].weight) == 1


def test_task_heads_are_left_alone():
    skipped = actions(sf.prune(tiny_models.classifier(), "2:4"), "skipped")
    assert {name for name, note in skipped.items() if "output head" in note} == {"bert.pooler.dense", "classifier"}


def test_a_pattern_names_whole_modules_and_what_is_inside_them():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4)) for _ in range(12)))
    assert list(actions(sf.prune(model, "2:4", exclude="1"), "skipped")) == ["1.0"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"include": ["*.mpl.*"]}, r'include: "\*.mpl.\*" matches no layer. Did you mean "\*.mlp.\*"'),
        ({"exclude": ["lm_haed"]}, 'Did you mean "lm_head"'),
        ({"include": []}, "selects nothing"),
        ({"include": [3]}, "expected a list of patterns"),
        ({"exclude": ["*"]}, "no layer to prune"),
        ({"method": "magnitud"}, 'Did you mean "magnitude"'),
        ({"options": {"x": 1}}, "takes no options"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    model = tiny_models.gpt2()
    before = snapshot(model)
    with pytest.raises(sf.SparseframeError, match=message):
        sf.prune(model, "2:4", **arguments)
    assert snapshot(model) == before


def test_a_model_without_a_layer_to_prune_is_an_error():
    with pytest.raises(sf.ConfigError, match="no layer to prune"):
        sf.prune(nn.Sequential(nn.Embedding(4, 4)), "2:4")


def test_nan_in_the_last_layer_is_refused_before_any_work():
    model, calls = mlp(), []
    model[4].weight.data[1, 2] = math.nan
    before = snapshot(model)
    with pytest.raises(sf.TensorError, match=r"^4: its weight holds 1 NaN"):
        sf.prune(model, "2:4", progress=lambda *call: calls.append(call))
    assert (snapshot(model), calls) == (before, [])


def test_a_pruner_that_scribbles_and_then_fails_changes_nothing(registry):
    def scribble(weight, statistics, pattern, select):
        if len(weight.mul_(2)) == 5:
            raise KeyboardInterrupt
        return weight, select(weight.abs(), pattern)

    registry.register(plugin(pruners=[sf.Pruner(name="scribble", summary="", target=scribble)]), "test")
    model = mlp()
    before = snapshot(model)
    with pytest.raises(KeyboardInterrupt):
        sf.prune(model, "2:4", method="scribble")
    assert snapshot(model) == before


def test_an_interrupt_waits_for_the_last_change():
    made, interrupts = [], [KeyboardInterrupt()]

    def interrupted():
        if interrupts:
            raise interrupts.pop()
        made.append(2)

    with pytest.raises(KeyboardInterrupt):
        commit([lambda: made.append(1), interrupted, lambda: made.append(3)])
    assert made == [1, 2, 3]


def test_heads_are_found_in_wrappers_and_in_t5():
    wrapped = nn.DataParallel(nn.ModuleDict({"body": nn.Linear(8, 8), "classifier": nn.Linear(8, 2)}))
    assert list(actions(sf.prune(wrapped, "2:4"), "skipped")) == ["module.classifier"]
    answering = transformers.T5ForQuestionAnswering(tiny_models.t5().config)
    assert "output head" in actions(sf.prune(answering, "2:4"), "skipped")["qa_outputs"]


def test_float8_and_extra_matrices_are_skipped_with_a_reason():
    model = mlp()
    model[2].to(torch.float8_e4m3fn)
    model[4].adapter = nn.Parameter(torch.ones(4, 32))
    skipped = actions(sf.prune(model, "2:4"), "skipped")
    assert "float8" in skipped["2"] and "register_layer_type" in skipped["4.adapter"]
    assert sf.calculate_density(model[2].weight) <= sf.calculate_density(torch.ones(3, dtype=torch.uint16)) == 1


def test_a_looser_mask_is_announced():
    sf.prune(model := mlp(), 0.9)
    assert "replaces one that kept fewer" in actions(sf.prune(model, "2:4"), "pruned")["0"]


@pytest.mark.parametrize("scope", ["layer", "global"])
def test_a_pruner_may_know_its_layers_name(registry, scope):
    def by_name(weight, statistics, pattern, select, *, name):
        scores = weight.abs()
        return weight, select(-scores if name == "2" else scores, pattern)

    registry.register(plugin(pruners=[sf.Pruner(name="named", summary="", target=by_name, takes_name=True)]), "mine")
    model = mlp()
    largest = [layer.weight.abs().argmax() for layer in model[::2]]
    sf.prune(model, 0.3, "named", scope=scope)
    kept = [bool(layer.weight.flatten()[index]) for layer, index in zip(model[::2], largest, strict=True)]
    assert kept == [True, False, True]
