"""Work on another device gives what it gives on the CPU. Without a GPU, that device is simulated."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import sparseframe as sf
import tiny_models
from convolutional_models import resnet, with_statistics
from simulated_device import is_there, simulated
from sparseframe.calibration.devices import on_device, working_on
from support import mlp, snapshot

GPUS = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}


def texts():
    tokens = torch.randint(2, 16, (6, 8, 12))
    return [{"input_ids": each, "attention_mask": (torch.arange(12) < each[:, :1] + 3).long()} for each in tokens]


MODELS = {
    "mlp": lambda: (mlp(), torch.randn(4, 64, 24).unbind()),
    "gpt2": lambda: (tiny_models.gpt2(), texts()),
    "bert": lambda: (tiny_models.classifier(), texts()),
    "resnet": lambda: (with_statistics(resnet()), torch.randn(3, 4, 3, 32, 32).unbind()),
}


def recovered(model, data, **options):
    dense = copy.deepcopy(model)
    sf.prune(model, "2:4")
    return sf.recover(model, dense, data, steps=8, reconstruction=0.5, **options)


WORK = {
    "admm": lambda model, data, **options: sf.prune(model, "50% 1x4", "admm", data, **options),
    "sparsegpt": lambda model, data, **options: sf.prune(model, "2:4", "sparsegpt", data, include="*", **options),
    "wanda": lambda model, data, **options: sf.prune(model, 0.5, "wanda", data, scope="sensitivity", **options),
    "shrink": lambda model, data, **options: sf.shrink(model, 0.75, data, batches=4, **options),
    "recover": recovered,
}


@pytest.fixture(params=["simulated", *(name for name, is_at_hand in GPUS.items() if is_at_hand)])
def device(request):
    """Its name, and the context in which it exists."""
    return ("mps", simulated) if request.param == "simulated" else (request.param, lambda *_: nullcontext())


def outputs(model, data):
    with torch.no_grad():
        output = model(**data[0]) if isinstance(data[0], dict) else model(data[0])
    return getattr(output, "logits", output)


@pytest.mark.parametrize("work", WORK)
@pytest.mark.parametrize("family", MODELS)
def test_it_gives_the_same_model_and_leaves_it_on_the_cpu(family, work, device):
    name, exists = device
    dense, data = MODELS[family]()
    model, expected = copy.deepcopy(dense.eval()), copy.deepcopy(dense)
    WORK[work](expected, data)
    with exists(model.parameters()) as seen:
        WORK[work](model, data, device=name)
        assert all(tensor.is_cpu for tensor in (*model.parameters(), *model.buffers()))
    harms = [float((outputs(each, data) - outputs(dense, data)).norm()) for each in (model, expected)]
    assert 0 < harms[0] == pytest.approx(harms[1], rel=0.3)
    assert seen is None or seen.work[True] > 0.5 * seen.work[False]


def test_one_block_is_there_at_a_time():
    model = tiny_models.classifier()
    with simulated(model.parameters()) as seen:
        sf.prune(model, "2:4", "admm", texts(), device="mps")
    assert seen.most_weights == sum(each.numel() for each in model.bert.encoder.layer[0].parameters())


@pytest.mark.parametrize("free", [2**40, 2**10])
@pytest.mark.parametrize("family", ["gpt2", "resnet"])
def test_distillation_takes_all_blocks_only_if_they_fit(family, free):
    dense, data = MODELS[family]()
    sf.prune(model := copy.deepcopy(dense.eval()), "2:4")
    options = {"steps": 4, "reconstruction": 0}
    expected = sf.recover(copy.deepcopy(model), dense, data, **options)
    idle = []
    with simulated(free=free) as seen:
        found = sf.recover(model, dense, data, device="mps", progress=lambda *_: idle.append(seen.held()), **options)
    assert found.after == pytest.approx(expected.after, rel=1e-3) and found.after < found.before
    assert ("one block at a time" in str(found)) == (max(idle) <= 4) == (free == 2**10)  # the loss may stay


def test_a_backward_pass_takes_frozen_weights_from_their_own_memory():
    model = Wrapped(lambda model, x: model.blocks[0](x)).requires_grad_(False)
    x, weight = torch.randn(3, 8, requires_grad=True), model.blocks[0].layer.weight
    with simulated(), working_on("mps"), on_device(model):
        total = model(x).sum()
        weight.data.fill_(1)
        total.backward()
    assert (x.grad == 8).all()


def test_an_error_leaves_the_model_as_it_was():
    def interrupt(stage, done, total):
        if stage == "prune" and done == 2:
            raise KeyboardInterrupt

    model, data = MODELS["mlp"]()
    before = snapshot(model)
    with simulated(), pytest.raises(KeyboardInterrupt):
        sf.prune(model, "2:4", "admm", data, device="mps", progress=interrupt)
    assert not any(map(is_there, model.parameters())) and snapshot(model) == before


@pytest.mark.parametrize(
    ("name", "message"), [("gpu", "expected a device"), ("meta", "cannot be used"), ("cuda:99", "cannot be used")]
)
@pytest.mark.parametrize("work", ["admm", "shrink", "recover"])
def test_a_device_that_is_not_there_is_refused(work, name, message):
    with pytest.raises(sf.ConfigError, match=message):
        WORK[work](*MODELS["mlp"](), device=name)


def test_a_pipeline_names_it_for_each_step_and_checks_it_first(tmp_path):
    (path := tmp_path / "p.toml").write_text("""steps = [
        {kind = "shrink", keep = 0.8, device = "mps"},
        {kind = "prune", pattern = "2:4", method = "admm", device = "mps"},
        {kind = "recover", steps = 4, device = "mps"},
    ]""")
    model, data = MODELS["mlp"]()
    with simulated() as seen:
        sf.Pipeline.from_toml(path).run(model, data, measure=False)
    assert seen.work[True] and sf.check_sparsity(model[0].weight, "2:4")
    with pytest.raises(sf.ConfigError, match=r"steps\[2\].*cannot be used"):
        sf.Pipeline.from_toml(path, {f"steps[{k}].device": name for k, name in enumerate(["cpu", "cpu", "cuda:99"])})


@pytest.mark.parametrize("work", ["admm", "shrink", "recover"])
@pytest.mark.parametrize("family", ["bert", "resnet"])
def test_a_model_that_is_there_whole_needs_no_float64(family, work):
    model, data = MODELS[family]()
    with simulated():
        for tensor in *model.parameters(), *model.buffers():
            tensor.data = tensor.data.to("mps")
        WORK[work](model, data)
        assert all(map(is_there, model.parameters()))


@pytest.mark.parametrize("free", [2**40, 0])
@pytest.mark.parametrize("family", ["t5", "albert", "mixtral", "llama"])
def test_shared_blocks_experts_and_a_compressed_student(family, free):
    dense = getattr(tiny_models, family)()
    model, data = copy.deepcopy(dense), tiny_models.batches(dense)
    with simulated():
        sf.prune(model, "2:4", "admm", data, device="mps")
    sf.compress(model, layout="nm", include="*.0.*")
    with simulated(free=free):
        report = sf.recover(model, dense, data, steps=4, device="mps")
    assert report.after <= report.before and not any(map(is_there, model.parameters()))


class Wrapped(nn.Module):
    """`function(model, x)` is the forward, and `step(layer, *arguments)` that of each of two blocks."""

    class Block(nn.Module):
        def __init__(self, step):
            super().__init__()
            self.layer, self.step = nn.Linear(8, 8), step

        def forward(self, *arguments):
            return self.step(self.layer, *arguments)

    def __init__(self, function, step=lambda layer, x: layer(x)):
        super().__init__()
        self.blocks = nn.ModuleList(self.Block(step) for _ in range(2))
        self.lstm = nn.LSTM(8, 8)
        self.function = function

    def forward(self, x):
        return self.function(self, x)


def packing(model, x):
    return model.blocks[0](model.lstm(nn.utils.rnn.pack_padded_sequence(x, [4, 4, 3, 1]))[0].data)


def in_place(model, x):
    return model.blocks[1](model.blocks[0](y := x + 1) + y)


@pytest.mark.parametrize("free", [2**40, 0])
@pytest.mark.parametrize("arguments", [(packing,), (in_place, lambda layer, x: layer(x.relu_()))])
def test_packed_sequences_and_writes_to_an_argument(arguments, free):
    dense, data = Wrapped(*arguments), torch.randn(4, 4, 4, 8).unbind()
    expected = recovered(copy.deepcopy(dense), data)
    with simulated(free=free):
        found = recovered(dense, data, device="mps")
    assert (found.before, found.after) == pytest.approx((expected.before, expected.after), rel=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            (lambda model, x: model.blocks[0](x, []), lambda layer, x, seen: seen.append(x) or layer(x)),
            "changes a list",
        ),
        ((lambda model, x: model.blocks[0](x) @ model.blocks[0].layer.weight,), "only in its forward"),
    ],
)
def test_what_cannot_go_block_by_block_is_refused(arguments, message):
    with simulated(), pytest.raises(sf.ConfigError, match=message):
        recovered(Wrapped(*arguments), torch.randn(4, 4, 8).unbind(), device="mps")
