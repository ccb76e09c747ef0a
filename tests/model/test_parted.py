"""Compressed attention and recurrent modules, and linear subclasses, against torch's own on the same weights."""

import copy
import itertools
import json
import pickle

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import sparseframe as sf
from sparseframe.model.reports import memory_bytes
from support import TESTS, Mixed


def pair(module):
    sf.prune(module.eval(), 0.6)
    sf.remove_masks(dense := copy.deepcopy(module))
    report = sf.compress(module, layout="csr")
    assert {layer.action for layer in report.layers} == {"compressed"} and isinstance(module, type(dense))
    return module, dense


def assert_same(model, dense, *args, **kwargs):
    torch.testing.assert_close(model(*args, **kwargs), dense(*args, **kwargs), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [{}, {"batch_first": True, "bias": False}, {"kdim": 6, "vdim": 10}, {"add_bias_kv": True, "add_zero_attn": True}],
)
def test_attention_with_any_masks(settings):
    model, dense = pair(nn.MultiheadAttention(8, 2, **settings))
    inputs = torch.randn(3, 4, 8), torch.randn(3, 5, dense.kdim), torch.randn(3, 5, dense.vdim)
    assert_same(model, dense, *(x[0] for x in inputs), torch.arange(5) > 3)
    inputs = inputs if dense.batch_first else [x.transpose(0, 1) for x in inputs]
    padding = torch.arange(5) >= torch.tensor([[5], [2], [3]])
    masks = [(None, None), (padding, torch.ones(4, 5).triu(1).bool()), (padding * -9.0, torch.randn(6, 4, 5))]
    for (keys, pairs), weights, average in itertools.product(masks, (True, False), (True, False)):
        assert_same(model, dense, *inputs, keys, weights, pairs, average)
    with pytest.raises(sf.TensorError, match="attn_mask"):
        model(*inputs, attn_mask=torch.zeros(1, 5))


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.LSTM(6, 8, 2, bidirectional=True, proj_size=5),
        lambda: nn.LSTM(6, 8, batch_first=True, bias=False),
        lambda: nn.GRU(6, 8, 2, bidirectional=True, batch_first=True),
        lambda: nn.RNN(6, 8, 2, nonlinearity="relu"),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_sequences_padded_packed_and_alone(build):
    model, dense = pair(build())
    x = torch.randn(4, 4, 6, requires_grad=True)
    model.flatten_parameters()
    for given in x, x[0], pack_padded_sequence(x, [2, 4, 1, 3], dense.batch_first, enforce_sorted=False):
        assert_same(model, dense, given)
        assert_same(model, dense, given, dense(given)[1])
    torch.testing.assert_close(*(torch.autograd.grad(each(x)[0].square().sum(), x) for each in (model, dense)))
    with pytest.raises(sf.TensorError, match="hidden state"):
        model(x, dense(x[:2, :2])[1])


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_cells(kind):
    model, dense = pair(kind(6, 8))
    for x in torch.randn(3, 6), torch.randn(6):
        assert_same(model, dense, x)
        assert_same(model, dense, x, dense(x))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(32, 32, batch_first=True)
        self.attention = nn.MultiheadAttention(32, 2, batch_first=True)

    def forward(self, x):
        x = self.rnn(x)[0]
        return self.attention(x, x, x)[0]


def test_they_are_smaller_and_are_saved_loaded_and_exported_under_their_old_keys(tmp_path):
    model, x = Net().eval(), torch.randn(2, 5, 32)
    sf.prune(model, "2:4")
    dense, before = copy.deepcopy(model), memory_bytes(Net())
    sf.compress(model, weights="int8")
    assert memory_bytes(model) < 0.4 * before
    torch.testing.assert_close(model.attention.in_proj_weight + 0, dense.attention.in_proj_weight, atol=2e-3, rtol=0)
    sf.save(model, tmp_path / "ours")
    loaded = sf.load(tmp_path / "ours", Net().eval())
    for other in loaded, sf.load(tmp_path / "ours", copy.deepcopy(loaded)), pickle.loads(pickle.dumps(model)):
        assert torch.equal(other(x), model(x))
    sf.export(model, tmp_path / "dense")
    dense.load_state_dict(load_file(tmp_path / "dense/model.safetensors"))
    assert_same(model, dense, x)
    loaded.load_state_dict(dense.state_dict())
    assert sf.export(model, tmp_path / "onnx", format="onnx", example=x).output_error < 1e-4
    sf.save(dense, tmp_path / "whole")
    assert type(sf.load(tmp_path / "whole", loaded).rnn) is nn.LSTM


def test_a_module_without_a_compressed_layer_stays_as_it_was():
    model = Net()
    sf.prune(model, "2:4")
    parameters, mask = list(model.rnn.parameters()), model.rnn.weight_hh_l0_mask
    sf.compress(model, weights="int8", exclude=["rnn.weight_*", "*.in_proj_weight"])
    assert type(model.rnn) is nn.LSTM and model.rnn.weight_hh_l0_mask is mask
    assert list(map(id, model.rnn.parameters())) == list(map(id, parameters))
    assert isinstance(model.attention.out_proj, sf.CompressedLayer) and type(model.attention.q_proj) is nn.Linear
    assert model(torch.ones(1, 2, 32)).isfinite().all()


@pytest.mark.parametrize(
    ("forward", "is_plain"),
    [
        (lambda self, x: x @ self.weight.T + self.bias, True),
        (lambda self, x: x @ self.weight.T, False),
        (lambda self, x: nn.Linear.forward(self, x).clamp(-100, 100), False),
        (lambda self, x: nn.Linear.forward(self, x.half().float()), False),
        (lambda self, x: nn.Linear.forward(self, x.float()), False),
        (lambda self, x: nn.Linear.forward(self, nn.functional.dropout(x, 0.1, self.training)), False),
        (lambda self, x: nn.Linear.forward(self, x).squeeze(-1), False),
        (lambda self, x, scale=1: nn.Linear.forward(self, x) * scale, False),
    ],
)
def test_a_linear_subclass_is_compressed_if_it_computes_the_matmul(forward, is_plain):
    model = nn.Sequential(type("Own", (nn.Linear,), {"forward": forward})(16, 16))
    (layer,) = sf.compress(model, weights="int8").layers
    assert layer.note == (None if is_plain else "Own has a forward of its own")


def test_falcon(tmp_path):
    config = hf.FalconConfig(vocab_size=16, hidden_size=32, num_hidden_layers=1, num_attention_heads=2)
    model, tokens = hf.FalconForCausalLM(config).eval(), torch.randint(16, (2, 5))
    expected = model(tokens).logits
    assert {layer.action for layer in sf.compress(model, weights="int8").layers} == {"compressed"}
    sf.save(model, tmp_path)
    assert (sf.load(tmp_path)(tokens).logits - expected).norm() < 0.02 * expected.norm()


@torch.no_grad()
def test_format_8():
    folder = TESTS / "checkpoints/version_8_parted"
    found = sf.load(folder, Mixed()).eval()(torch.arange(8192.0).sin().view(1, 8, 32, 32)[..., :4, :4])
    torch.testing.assert_close(found.flatten(), torch.tensor(json.loads((folder / "expected.json").read_text())))
