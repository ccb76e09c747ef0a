"""Masks through training: optimizers, schedules, resuming, and the functions that look after masks."""

import copy
import io
import math
import warnings

import pytest
import torch
import transformers
from torch import nn, optim

import sparseframe as sf
import tiny_models
from support import Mixed, actions, mlp, run, snapshot

pytestmark = pytest.mark.filterwarnings("error:training will fill")


def train(model, optimizer, steps, first=0, shape=(6, 24)):
    for step in range(first, first + steps):
        x = torch.randn(shape, generator=torch.Generator().manual_seed(step)).to(next(model.parameters()).dtype)

        def closure(x=x):
            optimizer.zero_grad()
            loss = (model(x) - 1).square().mean()
            loss.backward()
            return loss

        if isinstance(optimizer, optim.LBFGS):
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()


def densities(model):
    return [sf.calculate_density(p) for p in model.parameters() if p.dim() >= 2]


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


class Nested(optim.SGD):
    def step(self):
        super().step()


OPTIMIZERS = {
    "momentum": lambda p: optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.1),
    "fused sgd": lambda p: optim.SGD(p, 0.1, momentum=0.9, fused=True),
    "fused adamw": lambda p: optim.AdamW(p, 0.01, fused=True),
    "foreach adam": lambda p: optim.Adam(p, 0.01, foreach=True),
    "muon": lambda p: optim.Muon([w for w in p if w.dim() == 2], 0.01),
    "lbfgs": lambda p: optim.LBFGS(p, 0.1, max_iter=3),
    "groups": lambda p: optim.AdamW([{"params": [w]} for w in p]),
    **{
        kind.__name__: kind
        for kind in (optim.Adafactor, optim.Adagrad, optim.NAdam, optim.RMSprop, optim.Rprop, Nested)
    },
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_equals_that_of_a_model_that_is_masked_by_hand(name):
    model = mlp()
    sf.prune(model, "2:4")
    start, reference = copy.deepcopy(model), copy.deepcopy(model)
    for layer in reference[::2]:
        layer.weight.register_hook(lambda gradient, mask=layer.weight_mask: gradient * mask)
    optimizer = OPTIMIZERS[name](model.parameters())
    keeper = sf.keep_masks(model, optimizer)
    train(model, optimizer, 3)
    by_hand = OPTIMIZERS[name](reference.parameters())
    for step in range(3):
        train(reference, by_hand, 1, step)
        for layer in reference[::2]:
            layer.weight.data *= layer.weight_mask
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    assert densities(model) == [0.5] * 3 and keeper.steps == 3 and not torch.equal(model[0].weight, start[0].weight)


@pytest.mark.parametrize("name", ["momentum", "fused adamw"])
def test_pruning_after_the_optimizer_has_gathered_momentum(name):
    model = mlp()
    sf.keep_masks(model, optimizer := OPTIMIZERS[name](model.parameters()))
    scheduler = optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for pattern, density in ("3:4", 0.75), ("1:4", 0.25):
        train(model, optimizer, 2)
        sf.prune(model, pattern)
        train(model, optimizer, 2)
        with warnings.catch_warnings(action="error"):
            scheduler.step()
        assert densities(model) == [density] * 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_a_large_weight_is_zero_even_where_the_step_made_it_nan(threads, dtype):
    threads(2)
    layer = nn.Linear(701, 403, dtype=dtype)
    sf.prune(layer, 0.6)
    expected = layer.weight.detach() - layer.weight_mask.to(dtype)
    sf.keep_masks(layer, optimizer := optim.SGD([layer.weight], 1.0))
    layer.weight.grad = torch.where(layer.weight_mask, 1.0, math.nan).to(dtype)
    optimizer.step()
    assert torch.equal(layer.weight, expected)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("enabled", [False, True])
def test_a_grad_scaler_on_off_and_skipping(enabled, fused):
    model, scaler = mlp(), torch.amp.GradScaler("cpu", enabled=enabled)
    sf.prune(model, "2:4")
    keeper = sf.keep_masks(model, optimizer := optim.AdamW(model.parameters(), fused=fused))
    for factor in 1, math.inf if enabled else 1, 1:
        optimizer.zero_grad()
        with torch.autocast("cpu"):
            loss = model(torch.randn(4, 24)).float().square().mean() * factor
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        assert densities(model) == [0.5] * 3
    assert keeper.steps == 3 - enabled


def test_convolution_attention_and_lstm_stay_masked_and_then_train_freely():
    model = Mixed().to(memory_format=torch.channels_last)
    sf.prune(model, "2:4")
    sf.keep_masks(model, optimizer := optim.Adam(model.parameters()))
    train(model, optimizer, 3, shape=(2, 8, 4, 4))
    assert densities(model) == [0.5] * 6
    assert str(sf.remove_masks(model)) == "Removed 6 masks." and not list(model.buffers())
    ordinary = Mixed()
    ordinary.load_state_dict(model.state_dict())
    for each in model, ordinary:
        train(each, optim.SGD(each.parameters(), 0.1), 2, shape=(2, 8, 4, 4))
    torch.testing.assert_close(model.state_dict(), ordinary.state_dict())


def test_a_compiled_model_and_step():
    model = mlp()
    sf.prune(model, "2:4")
    compiled, optimizer = torch.compile(model, backend="eager", fullgraph=True), optim.AdamW(model.parameters())
    keeper = sf.keep_masks(compiled, optimizer)
    for _ in range(2):
        compiled(torch.randn(3, 24)).sum().backward()
        torch.compile(optimizer.step, backend="eager")()
    assert densities(model) == [0.5] * 3 and keeper.steps == 2 and "0.weight" in keeper.state_dict()["masks"]


def test_a_second_call_replaces_the_first_and_remove_lets_go():
    model = mlp()
    sf.prune(model, "2:4")
    optimizer = optim.SGD(model.parameters(), 0.1)
    first, second = sf.keep_masks(model, optimizer), sf.keep_masks(model, optimizer)
    train(model, optimizer, 1)
    second.remove()
    train(model, optimizer, 1)
    assert (first.steps, second.steps, set(optimizer.state_dict())) == (0, 1, {"state", "param_groups"})
    assert not sf.check_masks(model)


def test_the_schedule_follows_the_cubic_curve_and_never_gives_a_weight_back():
    model, found = mlp(), []
    schedule = sf.Gradual(0.8, start=2, end=9, every=2, exclude="4")
    keeper = sf.keep_masks(model, optimizer := optim.AdamW(model.parameters(), 0.1), schedule=schedule)
    for step in range(11):
        zeros = model[0].weight == 0
        train(model, optimizer, 1, step)
        assert (model[0].weight[zeros] == 0).all()
        found.append(1 - densities(model)[0])
    shares = [0.8 * (1 - (1 - t / 7) ** 3) for t in (0, 0, 0, 2, 2, 4, 4, 6, 7, 7, 7)]
    assert found == pytest.approx(shares, abs=1e-3)
    assert densities(model)[2] == 1 and keeper.report.sparsity == 0.8


@pytest.mark.parametrize(
    ("pattern", "options"),
    [
        ("2:4", {"algorithm": "2d_best"}),
        ("2:8", {}),
        ("75% 4x4", {}),
        (0.9, {"scope": "global"}),
        ({"0": "1:4", "2": 0.5}, {}),
    ],
    ids=str,
)
def test_a_schedule_ends_where_prune_does(pattern, options):
    model = mlp()
    keeper = sf.keep_masks(
        model, optimizer := optim.SGD(model.parameters(), 0.01), schedule=sf.Gradual(pattern, end=6, **options)
    )
    train(model, optimizer, 1)
    on_the_way = keeper.report.sparsity
    train(model, optimizer, 7)
    assert (
        0 < on_the_way < keeper.report.sparsity == pytest.approx(sf.prune(mlp(), pattern, **options).sparsity, abs=0.02)
    )
    assert sf.check_masks(model)


def test_a_schedule_does_not_reopen_a_model_that_starts_out_sparse():
    model = mlp()
    sf.prune(model, 0.7)
    sf.keep_masks(model, optimizer := optim.Adam(model.parameters()), schedule=sf.Gradual(0.9, end=20))
    train(model, optimizer, 3)
    assert densities(model) == pytest.approx([0.3] * 3)


@pytest.mark.parametrize("weights_first", [False, True])
def test_a_resumed_run_equals_one_that_never_stopped(weights_first):
    def start():
        model = mlp()
        optimizer = optim.AdamW(model.parameters(), 0.01)
        sf.keep_masks(model, optimizer, schedule=sf.Gradual(0.9, end=8, every=3))
        return model, optimizer

    straight = start()
    train(*straight, 4)
    saved = through_a_file([part.state_dict() for part in straight])
    train(*straight, 6, first=4)
    resumed = start()
    for part, state in list(zip(resumed, saved, strict=True))[:: 1 if weights_first else -1]:
        part.load_state_dict(state)
    train(*resumed, 6, first=4)
    assert snapshot(resumed[0], ids=False) == snapshot(straight[0], ids=False)
    optim.AdamW(mlp().parameters()).load_state_dict(saved[1])


def test_a_state_that_does_not_fit_changes_nothing():
    model = mlp()
    sf.prune(model, "2:4")
    saved = sf.keep_masks(model, optim.SGD(model.parameters())).state_dict()
    other = nn.Sequential(*mlp()[:4], nn.Linear(32, 6))
    keeper = sf.keep_masks(other, optim.SGD(other.parameters()))
    for state, message in (saved, r"4.weight: it is \[5, 32\]"), (model.state_dict(), "keep_masks wrote"):
        with pytest.raises(sf.CheckpointError, match=message):
            keeper.load_state_dict(state)
    assert not list(other.buffers())


def test_eight_rounds_take_no_more_room_than_one(tmp_path):
    model, sizes = mlp(), set()
    sf.keep_masks(model, optimizer := optim.SGD(model.parameters(), 0.1))
    for _ in range(8):
        memory = sf.prune(model, 0.5).model_bytes
        train(model, optimizer, 1)
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        sizes.add((memory, sf.save(model, tmp_path).weight_bytes, file.tell()))
    assert len(sizes) == 1


def test_masks_from_the_zeros_of_a_checkpoint():
    pruned, model = Mixed(), Mixed()
    sf.prune(pruned, "2:4", exclude="conv")
    pruned.out.weight.data.zero_()
    model.load_state_dict(pruned.state_dict())
    forgetful = copy.deepcopy(model)
    sf.keep_masks(forgetful, optimizer := optim.Adam(forgetful.parameters()))
    with pytest.warns(UserWarning, match="fill the zeros of attention.in_proj_weight, .*adopt_masks"):
        train(forgetful, optimizer, 1, shape=(2, 8, 4, 4))

    skipped = actions(sf.adopt_masks(model), "skipped")
    assert list(skipped) == ["conv", "out"] and skipped["conv"] == "not pruned" and "all zeros" in skipped["out"]
    sf.keep_masks(model, optimizer := optim.Adam(model.parameters()))
    train(model, optimizer, 3, shape=(2, 8, 4, 4))
    assert densities(model) == [1, 0.5, 0.5, 0.5, 0.5, 1]
    with pytest.raises(sf.ConfigError, match="no zeros to take masks from"):
        sf.adopt_masks(mlp())


def test_a_merged_adapter_is_noticed_and_undone():
    model = mlp()
    assert str(sf.check_masks(model)) == "the model has no masks"
    sf.prune(model, "2:4")
    merged = model[2].weight.data.add_(torch.randn(32, 2) @ torch.randn(2, 40)).clone()
    assert str(sf.check_masks(model)) == "2.weight has 640 non-zeros outside its mask"
    assert [name for name, note in actions(sf.apply_masks(model), "applied").items() if note] == ["2"]
    assert torch.equal(model[2].weight, merged * model[2].weight_mask) and sf.check_masks(model)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: sf.keep_masks(m, optim.SGD(mlp().parameters())), "none of the model's parameters"),
        (lambda m: sf.keep_masks(m, optim.SGD), "expected a torch optimizer"),
        (lambda m: sf.keep_masks(optim.SGD(m.parameters()), m), "expected a torch.nn.Module"),
        (lambda m: sf.keep_masks(m, optim.SGD(m.parameters()), schedule=0.9), "expected a sparseframe.Gradual"),
        (
            lambda m: sf.keep_masks(m, optim.SGD(m.parameters()), schedule=sf.Gradual(0.9, end=9, exclude="x")),
            "no layer",
        ),
        (lambda m: sf.Gradual(0.9, start=10, end=5), "before its start"),
        (lambda m: sf.Gradual(0.9, end=0.5), "end: expected a whole number"),
        (lambda m: sf.Gradual(0.9, end=5, every=0), "every: expected"),
        (lambda m: sf.Gradual(0.9, end=5, algorithm="2d_best"), "takes n:m"),
        (lambda m: sf.Gradual("8:64", end=5, algorithm="2d_best"), "8:64 is above the limit"),
        (sf.apply_masks, "has no masks"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(sf.ConfigError, match=message):
        call(mlp())


def test_a_mask_that_no_longer_fits_its_weight_is_an_error():
    resized, wrapped = mlp(), mlp()
    for model in resized, wrapped:
        sf.prune(model, "2:4")
    resized[4].weight = nn.Parameter(torch.ones(7, 32))
    nn.utils.parametrizations.weight_norm(wrapped[0])
    for model, message in (resized, r"4.weight is \[7, 32\]"), (wrapped, "no longer a parameter"):
        with pytest.raises(sf.TensorError, match=message):
            sf.keep_masks(model, optim.SGD(model.parameters()))


@pytest.mark.parametrize("own_optimizer", [False, True])
def test_the_hugging_face_trainer_with_a_schedule_and_a_resume(tmp_path, own_optimizer):
    examples = [{"input_ids": torch.randint(2, 16, (6,)), "labels": k % 2} for k in range(32)]

    def trained(resume):
        torch.manual_seed(0)
        model = tiny_models.classifier()
        settings = {"max_steps": 8, "save_steps": 3, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, learning_rate=0.01, **settings)
        optimizer = optim.AdamW(model.parameters(), 0.01) if own_optimizer else None
        trainer = transformers.Trainer(model, arguments, train_dataset=examples, optimizers=(optimizer, None))
        keeper = sf.keep_masks(model, optimizer or trainer, schedule=sf.Gradual("2:8", end=6, every=2))
        trainer.train(resume)
        assert keeper.steps == 8 and sf.calculate_density(model.bert.encoder.layer[1].output.dense.weight) == 0.25
        return snapshot(model, ids=False)

    assert trained(None) == trained(str(tmp_path / "checkpoint-3"))


def test_the_digits_example(request):
    result = run(request.config.rootpath / "examples/digits.py")
    dense, pruned, tuned = (float(line.split()[-1].rstrip("%")) for line in result.stdout.splitlines()[-3:])
    assert dense > 95 and tuned > max(pruned, dense - 1.5)


def test_an_optimizer_touches_only_its_own_weights():
    model = mlp()
    sf.prune(model, "2:4")
    generator, critic = model[:3], model[3:]
    for optimizer in (both := [optim.SGD(part.parameters(), 0.1) for part in (critic, generator)]):
        sf.keep_masks(model, optimizer)
    fake = generator(torch.randn(4, 24))
    for optimizer, given in zip(both, (fake.detach(), fake), strict=True):
        critic(given).sum().backward()
        model[0].requires_grad_(optimizer is both[0])
        optimizer.step()
    assert densities(model) == [0.5] * 3


class Sharpness(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base = optim.SGD(self.param_groups, 0.1)

    def step(self):
        self.base.step()


class Bare(optim.Optimizer):
    def __init__(self, parameters):
        self.base = optim.SGD(parameters, 0.1)
        self.param_groups, self.state = self.base.param_groups, {}

    def step(self):
        self.base.step()


@pytest.mark.parametrize("kind", [Sharpness, Bare])
def test_wrappers_that_step_an_inner_optimizer(kind):
    model = mlp()
    sf.prune(model, "2:4")
    keeper = sf.keep_masks(model, optimizer := kind(model.parameters()))
    for step in optimizer.step, optimizer.base.step, optimizer.step:
        model(torch.randn(4, 24)).sum().backward()
        step()
        assert densities(model) == [0.5] * 3
    assert keeper.steps == 3


def test_going_back_to_before_the_schedule_and_a_schedule_that_is_already_over():
    model = mlp()
    sf.keep_masks(model, optimizer := optim.SGD(model.parameters(), 0.1))
    train(model, optimizer, 2)
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    sf.keep_masks(model, optimizer, schedule=sf.Gradual(0.9, start=3, end=4))
    train(model, optimizer, 4)
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    train(model, optimizer, 1)
    assert densities(model) == [1] * 3
    sf.keep_masks(model, optimizer, schedule=sf.Gradual(0.9, end=2))
    with pytest.raises(sf.CheckpointError, match="would never prune"):
        optimizer.load_state_dict(saved[1])


def test_an_averaged_copy_and_a_distributed_checkpoint_beside_a_schedule():
    from torch.distributed.checkpoint.state_dict import get_state_dict

    model = mlp()
    keeper = sf.keep_masks(model, optimizer := optim.Adam(model.parameters()), schedule=sf.Gradual("2:4", end=1))
    get_state_dict(model, optimizer)
    assert (keeper.steps, densities(model)) == (0, [1] * 3)
    average = optim.swa_utils.AveragedModel(model)
    train(model, optimizer, 1)
    average.update_parameters(model)
    assert densities(average) == [0.5] * 3


def test_masks_survive_a_cast_of_every_buffer():
    model = mlp()
    sf.prune(model, "2:4")
    sf.keep_masks(model.type(torch.float64), optimizer := optim.SGD(model.parameters(), 0.1))
    train(model, optimizer, 1)
    assert densities(model) == [0.5] * 3
