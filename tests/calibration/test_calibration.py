"""The statistics that pruners get, against those of plain forward passes with hooks."""

import copy
import itertools
import types

import pytest
import torch
from torch import nn

import sparseframe as sf
import tiny_models
from sparseframe.calibration import data as data_module
from sparseframe.model import layers, offload
from support import LargestTensor, Mixed, actions, mlp, plugin, snapshot

FAMILIES = ["llama", "gpt2", "qwen_with_sliding_window", "gemma", "opt", "classifier", "deep_t5", "vit", "mixtral"]


@pytest.fixture
def gathered(registry):
    """Prunes by magnitude, and gives the report and each layer's statistics, found by the sum of its weights."""
    seen = {}

    def spy(weight, statistics, pattern, select):
        seen[round(float(weight.double().sum()), 7)] = statistics
        return weight, select(weight.abs(), pattern)

    registry.register(plugin(pruners=[sf.Pruner(name="spy", summary="", target=spy)]), "spy")

    def run(model, data, pattern=0.5, **arguments):
        keys = {
            name.removesuffix(".weight"): round(float(p.detach().double().sum()), 7)
            for name, p in model.named_parameters()
        }
        seen.clear()
        report = sf.prune(model, pattern, "spy", data, **arguments)
        return report, {name: seen[keys[name]] for name in actions(report, "pruned")}

    return run


def hessians(model, data):
    inputs = {}
    hooks = [
        module.register_forward_pre_hook(
            lambda _, x, name=name: inputs.setdefault(name, []).append(x[0].flatten(0, -2))
        )
        for name, module in model.named_modules()
        if layers.is_linear(module)
    ]
    with torch.no_grad():
        for batch in data:
            model(**batch) if isinstance(batch, dict) else model(batch.clone())
    for hook in hooks:
        hook.remove()
    return {name: (x := torch.cat(parts)).T @ x / len(x) for name, parts in inputs.items()}


def assert_in_turn(dense, pruned, found, data, block_of):
    """Each block's statistics are those of the dense block behind the pruned earlier ones."""
    order = [name for name in hessians(dense, data) if name in found]
    for _, names in itertools.groupby(order, block_of):
        expected = hessians(dense, data)
        for name in names:
            torch.testing.assert_close(found[name].hessian[0], expected[name], atol=1e-4, rtol=1e-3, msg=name)
            dense.get_submodule(name).weight.data = pruned.get_submodule(name).weight.data
    assert len(order) == len(found) > 0


def up_to_a_number(name):
    parts = name.split(".")
    return parts[: next((k + 1 for k, part in enumerate(parts) if part.isdigit()), len(parts))]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_block_is_calibrated_behind_the_pruned_ones(gathered, family):
    model = getattr(tiny_models, family)()
    dense, data = copy.deepcopy(model), tiny_models.batches(model)
    report, found = gathered(model, data, **{"exclude": "*.experts"} if family == "mixtral" else {})
    assert report.notes == ()
    assert_in_turn(dense, model, found, data, up_to_a_number)


class Outside(nn.Module):
    """Adds its residuals outside its blocks, which take None and an extra keyword."""

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(8, 8)

        def forward(self, x, nothing, *, gain):
            assert nothing is None
            return self.inner(x).tanh() * gain

    def __init__(self, depth):
        super().__init__()
        self.blocks = nn.ModuleList(self.Block() for _ in range(depth))

    def forward(self, x):
        for k, block in enumerate(self.blocks):
            x += block(x.clone(), None, gain=k + 1.0)
        return x


class SideChannel(Outside):
    """Its blocks pass state on through a list."""

    class Block(Outside.Block):
        def forward(self, x, state):
            state.append(self.inner(x + sum(state)).tanh())
            return state[-1]

    def forward(self, x):
        state = []
        for block in self.blocks:
            x = block(x, state)
        return x


@pytest.mark.parametrize(
    ("kind", "depth", "is_slow"), [(Outside, 4, False), (Outside, 12, True), (SideChannel, 4, True)]
)
def test_blocks_that_depend_on_more_than_the_last_output(gathered, kind, depth, is_slow):
    model, data = kind(depth), list(torch.randn(3, 20, 8))
    dense, originals = copy.deepcopy(model), torch.stack(data)
    report, found = gathered(model, data)
    assert_in_turn(dense, model, found, data, up_to_a_number)
    assert bool(report.notes) == is_slow
    assert torch.equal(torch.stack(data), originals)
    assert not any("forward" in vars(module) for module in model.modules())


def test_each_block_runs_twice_for_each_batch_however_deep_it_lies():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(10)))
    calls = []
    model[0][0].register_forward_pre_hook(lambda *_: calls.append(1))
    sf.prune(model, "2:4", "wanda", list(torch.randn(5, 4, 8)))
    assert len(calls) == 2 * 5 + 3  # one batch shows the route, and two check it


def test_a_block_that_is_called_repeatedly_counts_every_call(gathered):
    model = tiny_models.albert()
    dense, data = copy.deepcopy(model), tiny_models.batches(model)
    _, found = gathered(model, data, include="*.albert_layers.*")
    assert_in_turn(dense, model, found, data, up_to_a_number)
    assert {statistics.samples for statistics in found.values()} == {2 * 3 * 4 * 9}


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 8)
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        hidden, y = self.first(x), torch.zeros_like(x)
        for k in x[:, 0].long().unique().tolist():
            y[x[:, 0] == k] = self.experts[k](hidden[x[:, 0] == k])
        return self.last(y)


def test_experts_get_their_own_rows_and_one_that_is_never_reached_is_named(gathered):
    model, data = Experts(), torch.randn(3, 10, 8)
    data[:, :, 0] = torch.tensor([[0.0] * 10, [1.0] * 10, [0.0] * 4 + [1.0] * 6])
    unreached = model.experts[2].weight.clone()
    report, found = gathered(model, list(data))
    assert {name: s.samples for name, s in found.items()} == {"first": 30, "last": 30, "experts.0": 14, "experts.1": 16}
    assert "no sample reached it" in actions(report, "skipped")["experts.2"]
    assert torch.equal(model.experts[2].weight, unreached)
    with pytest.raises(sf.ConfigError, match=r"experts\.2: no sample reached"):
        sf.prune(model, 0.5, "wanda", list(data), include="experts.2")


def error_of(statistics, change):
    """The mean squared output that a change of the weight, as (outputs, inputs), makes by the statistics."""
    rows = change.reshape(len(statistics.hessian), -1, statistics.hessian.shape[1])
    return (rows @ statistics.hessian * rows).sum()


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv2d(8, 6, 3, stride=2, padding=1, groups=2), (5, 8, 9, 7)),
        (lambda: nn.Conv2d(8, 8, (2, 3), padding="same", dilation=(1, 2), groups=8), (5, 8, 6, 7)),
        (lambda: nn.Conv1d(6, 4, 3, padding=2, padding_mode="circular"), (6, 11)),
        (lambda: nn.Conv3d(4, 4, (1, 2, 3), padding="valid", stride=(1, 2, 1)), (2, 4, 3, 5, 5)),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_the_hessian_of_a_convolution_predicts_its_output(gathered, layer, shape):
    conv, x = layer(), torch.randn(shape)
    statistics = gathered(nn.Sequential(conv), [x])[1]["0"]
    conv.weight.data.normal_()
    conv.bias.data.zero_()
    y = conv(x)
    assert statistics.samples == y.numel() // conv.out_channels
    torch.testing.assert_close(error_of(statistics, conv.weight.movedim(1, -1)), y.square().sum() / statistics.samples)


def test_both_projections_of_attention_get_statistics(gathered):
    class Attend(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(8, 2, bias=False)

        def forward(self, query, memory):
            return self.attention(query, memory, 2 * memory)[0]

    model, query, memory = Attend(), torch.randn(5, 3, 8), torch.randn(7, 3, 8)
    y, out = model(query, memory), model.attention.out_proj.weight.clone()
    found = gathered(model, [(query, memory)])[1]
    expected = [x.flatten(0, 1).T @ x.flatten(0, 1) / (3 * len(x)) for x in (query, memory, 2 * memory)]
    torch.testing.assert_close(found["attention.in_proj_weight"].hessian, torch.stack(expected))
    torch.testing.assert_close(error_of(found["attention.out_proj"], out), y.square().sum() / 15)


def test_recurrent_layers_get_the_inputs_and_states_of_each_layer_and_direction(gathered):
    model, x = nn.LSTM(4, 6, 2, bidirectional=True), torch.randn(7, 3, 4)
    first = nn.LSTM(4, 6, bidirectional=True)
    first.load_state_dict(model.state_dict(), strict=False)
    between, last = first(x)[0], model(x)[0]
    found = gathered(model, [x])[1]
    sources = {"ih_l0": x, "hh_l0": between[..., :6], "ih_l1_reverse": between, "hh_l1_reverse": last[..., 6:]}
    for name, source in sources.items():
        torch.testing.assert_close(found[f"weight_{name}"].squares[0], source.square().mean((0, 1)))


def test_a_registered_layer_is_observed_through_its_matmul(gathered):
    class Projection(nn.Module):
        def __init__(self):
            super().__init__()
            self.kernel, self.weight = nn.Parameter(torch.randn(8, 4)), nn.Parameter(torch.randn(3, 8))

        def forward(self, x):
            return x @ self.kernel, (2 * x) @ self.weight.T

    sf.register_layer_type(Projection, "kernel", input_axis=0)
    sf.register_layer_type(Projection)
    found = gathered(nn.Sequential(Projection()), [x := torch.randn(2, 9, 8)])[1]
    torch.testing.assert_close(found["0.kernel"].squares[0], x.square().mean((0, 1)))
    torch.testing.assert_close(found["0"].squares[0], 4 * x.square().mean((0, 1)))


def assert_same_statistics(found, expected):
    assert found.keys() == expected.keys()
    for name in found:
        assert found[name].samples == expected[name].samples, name
        torch.testing.assert_close(found[name].hessian, expected[name].hessian, atol=1e-4, rtol=1e-3, msg=name)


@pytest.mark.parametrize(
    ("family", "side"), [("classifier", "right"), ("gpt2", "left"), ("opt", "right"), ("deep_t5", "right")]
)
def test_padded_and_unpadded_texts_give_the_same_statistics(gathered, family, side):
    model = getattr(tiny_models, family)()
    texts = [tiny_models.batches(model, 1, 1, length)[0] for length in (3, 9, 5, 5)]
    padded = {}
    for key in texts[0]:
        rows = [text[key][0] for text in texts]
        if key.startswith("decoder"):  # of the same padded length as the encoder's, and with other padding
            rows = rows[::-1]
            for text, row in zip(texts, rows, strict=True):
                text[key] = row[None]
        padded[key] = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
        padded[key.replace("input_ids", "attention_mask")] = (padded[key] != 0).long()
    expected = gathered(copy.deepcopy(model), texts)[1]
    assert_same_statistics(gathered(model, [padded])[1], expected)
    assert next(iter(expected.values())).samples == 22


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_the_padding_masks_of_torchs_transformer(gathered, batch_first):
    model, (src, tgt) = nn.Transformer(8, 2, 2, 2, 16, batch_first=batch_first), torch.randn(2, 4, 4, 8)
    lengths = torch.tensor([[4, 1, 2, 3], [2, 4, 3, 1]])
    src_padding, tgt_padding = torch.arange(4) >= lengths[..., None]

    def arranged(x):
        return x if batch_first else x.transpose(0, 1)

    single = [(arranged(src[k, None, :s]), arranged(tgt[k, None, :t])) for k, (s, t) in enumerate(lengths.T)]
    padded = {"src": arranged(src), "tgt": arranged(tgt), "tgt_key_padding_mask": tgt_padding}
    padded |= {"src_key_padding_mask": src_padding, "memory_key_padding_mask": src_padding}
    assert_same_statistics(gathered(copy.deepcopy(model), [padded])[1], gathered(model, single)[1])
    assert model.training


@pytest.mark.parametrize("make", [Mixed, tiny_models.resnet])
def test_calibration_leaves_modes_and_running_statistics_alone(make):
    model = make().train()
    buffers, x = (
        {name: b.clone() for name, b in model.named_buffers()},
        torch.randn(4, 8 if make is Mixed else 3, 16, 16),
    )
    report = sf.prune(model, "2:4", "sparsegpt", [x], batch_norm=False)
    assert all(module.training for module in model.modules())
    assert all(torch.equal(model.get_buffer(name), before) for name, before in buffers.items())
    assert not any("no sample" in note for note in actions(report, "skipped").values())
    assert sf.check_masks(model)


def test_activations_beyond_the_memory_limit_wait_on_disk(monkeypatch):
    model, data = mlp().bfloat16(), list(torch.randn(6, 50, 24).bfloat16())
    other = copy.deepcopy(model)
    sf.prune(model, "2:4", "admm", data)
    monkeypatch.setattr(offload, "MEMORY_BYTES", 5000)
    sf.prune(other, "2:4", "admm", data)
    torch.testing.assert_close(other.state_dict(), model.state_dict(), atol=0, rtol=0)


def test_no_tensor_grows_with_the_context_or_the_count_of_batches():
    def largest(count):
        model = tiny_models.llama()
        model.config.max_position_embeddings = 131_072
        data = tiny_models.batches(model, count, 32, 16)
        with LargestTensor() as found:
            sf.prune(model, "2:4", "wanda", data)
        return found.bytes

    assert largest(2) == largest(12) < 300_000


def test_a_generator_that_reuses_its_tensor(gathered):
    x = torch.randn(3, 30, 24)

    def refilled(buffer):
        yield from (buffer.copy_(part) for part in x)

    found = gathered(mlp(), refilled(torch.empty(30, 24)))[1]
    torch.testing.assert_close(found["0"].squares[0], x.square().mean((0, 1)))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, '"admm" needs calibration data'),
        ([], "data: there is no batch"),
        (iter(()), "read only once"),
        (torch.ones(2, 24), "put it in a list"),
        (["some text"], "not str"),
        ([("some text",)], "tokenizer"),
        ([(torch.ones(2, 24), torch.ones(2))], "leave labels out"),
        ([torch.ones(2, 24), torch.ones(3, 7)], r"fails on a batch of shape \[3, 7\]"),
        ([torch.ones(2, 24), torch.full((2, 24), torch.inf)], "0: its input holds NaN or infinity"),
        (itertools.repeat(torch.ones(1, 24)), "limit of 100 batches"),
    ],
)
def test_bad_data_is_named_and_changes_nothing(monkeypatch, data, message):
    monkeypatch.setattr(data_module, "MAX_BATCHES", 100)
    model = mlp()
    before = snapshot(model)
    with pytest.raises(sf.SparseframeError, match=message):
        sf.prune(model, "2:4", "admm", data)
    assert snapshot(model) == before


@pytest.mark.parametrize("method", ["wanda", "admm"])
def test_a_failure_in_a_late_block_takes_back_the_earlier_ones(monkeypatch, method):
    monkeypatch.setattr(offload, "MEMORY_BYTES", 4000)
    model, data = mlp(), [torch.randn(50, 24)]
    model[2].weight.data[0] = 1e30
    before = snapshot(model)
    with pytest.raises(sf.TensorError, match="4: its input holds NaN or infinity"):
        sf.prune(model, "2:4", "wanda", data)

    def interrupt(stage, done, total):
        if done == 1:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sf.prune(model, "2:4", method, data, progress=interrupt)
    assert snapshot(model) == before


class Boxed(Outside):
    """Its blocks take and return one mutable object."""

    class Block(Outside.Block):
        def forward(self, box):
            box.x = box.x + self.inner(box.x)
            return box

    def forward(self, x):
        box = types.SimpleNamespace(x=x)
        for block in self.blocks:
            box = block(box)
        return box.x


class Keeping(Outside):
    """Its blocks keep a tensor, which the parent reads."""

    class Block(Outside.Block):
        def forward(self, x):
            self.kept = self.inner(x)
            return self.kept.tanh()

    def forward(self, x):
        for block in self.blocks[:-1]:
            x = block(x)
        return self.blocks[-1](x + self.blocks[0].kept)


@pytest.mark.parametrize("kind", [Boxed, Keeping])
def test_state_outside_the_outputs_is_never_stale(gathered, kind):
    model, data = kind(3), list(torch.randn(3, 20, 8))
    dense = copy.deepcopy(model)
    assert_in_turn(dense, model, gathered(model, data)[1], data, up_to_a_number)


def test_padding_of_a_lone_decoder_of_labels_and_of_sound(gathered):
    padding = torch.arange(5) >= torch.tensor([[5], [2]])
    decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 16, batch_first=True), 2)
    batch = {"tgt": torch.randn(2, 5, 8), "memory": torch.randn(2, 5, 8), "tgt_key_padding_mask": padding}
    assert {s.samples for s in gathered(decoder, [batch])[1].values()} == {7}

    sizes = {f"{side}_{key}": 1 for side in ("encoder", "decoder") for key in ("layers", "attention_heads")}
    config = tiny_models.hf.M2M100Config(vocab_size=16, d_model=8, encoder_ffn_dim=8, decoder_ffn_dim=8, **sizes)
    ids = torch.randint(3, 16, (2, 5))
    batch = {"input_ids": ids[:, :4], "labels": ids.masked_fill(padding, -100)}
    found = gathered(tiny_models.hf.M2M100ForConditionalGeneration(config), [batch])[1]
    assert [found[f"model.{side}.layers.0.fc1"].samples for side in ("encoder", "decoder")] == [8, 7]

    layers = {"conv_dim": [8], "conv_kernel": [4], "conv_stride": [4], "num_conv_pos_embedding_groups": 2}
    model = tiny_models.hf.Wav2Vec2Model(
        tiny_models.hf.Wav2Vec2Config(**tiny_models.SIZE, intermediate_size=8, **layers)
    )
    batch = {"input_values": torch.randn(2, 20), "attention_mask": (~padding).repeat_interleave(4, 1).long()}
    assert {s.samples for s in gathered(model, [batch])[1].values()} == {7}
