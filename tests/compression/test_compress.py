import copy
import gc
import math
import weakref

import pytest
import torch
from torch import nn

import sparseframe as sf
from support import mlp, pruned_linear, snapshot


def test_sparse_is_chosen_only_where_it_wins():
    cases = [(768, "2:4"), (768, 0.75), (768, 0.95), (768, 0.5), (16, 0.9), (768, 0.0)]
    model = nn.Sequential(*(pruned_linear(size, size, pattern) for size, pattern in cases))
    report = sf.compress(model)
    assert [layer.layout for layer in report.layers] == ["nm", "csr", "csr", None, None, None]
    assert [type(layer) for layer in model] == [sf.SparseLinear] * 3 + [nn.Linear] * 3
    assert "kept dense 3: sparse would be slower" in str(report)
    assert report.layers[5].note == "not pruned"


def test_naming_the_rows_changes_the_choice():
    model = nn.Sequential(pruned_linear(768, 768, 0.5))
    assert sf.compress(model, rows=[1, 512]).layers[0].layout is None
    assert sf.compress(model, rows=512).layers[0].layout == "csr"


def test_no_dense_copy_is_kept():
    model = nn.Sequential(nn.Linear(768, 768))
    sf.prune(model, "2:4")
    old = weakref.ref(model[0].weight), weakref.ref(model[0].weight_mask)
    report = sf.compress(model)
    gc.collect()
    assert [reference() for reference in old] == [None, None]
    assert report.bytes_after == 768 * 768 * 2 + 768 * 768 // 8 + 768 * 4 + 8


def test_mode_frozen_weights_and_shared_layers_carry_over():
    shared = pruned_linear(8, 8, "2:4").requires_grad_(False)
    model = nn.Sequential(shared, nn.Sequential(shared)).eval()
    sf.compress(model, layout="nm")
    assert isinstance(model[0], sf.SparseLinear)
    assert model[0] is model[1][0]
    assert not model[0].training
    assert not model[0].values.requires_grad


def test_layers_that_a_swap_would_change_stay_dense():
    class Scaled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.Sequential(Scaled(8, 8), *(nn.Linear(8, 8) for _ in range(4)))
    model[1].register_forward_hook(lambda *_: None)
    model[2].register_buffer("scale", torch.ones(1))
    model[3].weight = model[4].weight
    sf.prune(model, "2:4")
    notes = [layer.note for layer in sf.compress(model, layout="nm").layers]
    for note, reason in zip(
        notes, ["forward of its own", "hooks", "holds scale", "tied to 4", "tied to 3"], strict=True
    ):
        assert reason in note


def test_a_dtype_without_a_kernel_stays_dense():
    model = nn.Sequential(pruned_linear(768, 768, 0.9)).half()
    assert "it is torch.float16" in sf.compress(model).layers[0].note


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("first", ["nm", None])  # with a dense first layer, torch nests the input
def test_transformer_encoder_in_eval_with_a_padding_mask(first):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2).eval()
    sf.prune(model, "2:4")
    dense, x = copy.deepcopy(model), torch.randn(2, 6, 16)
    padding = torch.arange(6) >= torch.tensor([[6], [3]])
    report = sf.compress(model, layout="nm", exclude=None if first else "layers.0")
    assert [layer.layout for layer in report.layers] == [first] * 6 + ["nm"] * 6
    with torch.no_grad():
        found, expected = (m(x, src_key_padding_mask=padding)[~padding] for m in (model, dense))
    torch.testing.assert_close(found, expected)


def test_a_failure_in_the_last_layer_changes_nothing():
    model = mlp()
    sf.prune(model, "2:4")
    sf.prune(model.append(nn.Linear(64, 8)), 0.2, include="5")
    before = snapshot(model)
    with pytest.raises(sf.PatternError, match=r"^5: the nm layout"):
        sf.compress(model, layout="nm")
    assert snapshot(model) == before
    model[5].weight.data[0, 0] = math.nan
    with pytest.raises(sf.TensorError, match=r"^5: its weight holds 1 NaN"):
        sf.compress(model, layout="csr")
    assert snapshot(model)[0] == before[0]


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (mlp(), {"layout": "crs"}, 'Did you mean "csr"'),
        (mlp(), {"rows": 0}, "row counts"),
        (mlp(), {"include": ["7"]}, "matches no layer"),
        (nn.Linear(4, 4), {}, "from_dense"),
        (nn.ReLU(), {}, "no layer to compress"),
        ("model", {}, "expected a torch.nn.Module"),
    ],
)
def test_bad_arguments(model, arguments, message):
    with pytest.raises(sf.SparseframeError, match=message):
        sf.compress(model, **arguments)
