import copy
import shutil

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import sparseframe as sf
from support import TESTS, Mixed, compressed_mlp, every_kind, mlp, run_script, snapshot

VERSION_1 = TESTS / "checkpoints/version_1"


def assert_same(found, expected):
    assert [type(module) for module in found.modules()] == [type(module) for module in expected.modules()]
    for tensors in nn.Module.named_parameters, nn.Module.named_buffers:
        torch.testing.assert_close(dict(tensors(found)), dict(tensors(expected)), atol=0, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_round_trip_is_exact(tmp_path, dtype):
    model = compressed_mlp().to(dtype)
    sf.save(model, tmp_path)
    fresh = mlp()
    assert sf.load(tmp_path, model=fresh) is fresh
    assert_same(fresh, model)


def test_version_1_loads(tmp_path):
    model = sf.load(shutil.copytree(VERSION_1, tmp_path / "copy"), model=mlp())
    expected = load_file(VERSION_1.with_name("version_1_dense.safetensors"))
    assert [getattr(layer, "layout", None) for layer in model[::2]] == ["nm", "csr", None]
    assert torch.equal(model[4].weight_mask, expected["4.weight"] != 0)
    for key, tensor in expected.items():
        assert torch.equal(getattr(model[int(key[0])], key[2:]), tensor)


def test_version_1_loads_every_kind_of_layer(tmp_path):
    model = sf.load(shutil.copytree(VERSION_1.with_name("version_1_every_kind"), tmp_path / "copy"), every_kind())
    layouts = {name: layer.layout for name, layer in model.items() if isinstance(layer, sf.SparseLinear)}
    assert layouts == dict.fromkeys(["nm", "half_nm", "conv1d", "shared"], "nm") | {"csr": "csr", "indices": "csr"}
    assert (model["shared"], model["norm"].unsaved.dtype) == (model["nm"], torch.float16)
    assert model["head"].weight is model["table"].weight
    model.update({name: model[name].to_dense() for name in layouts})
    found = dict(model.state_dict()) | {key: mask for key, mask in model.named_buffers() if key.endswith("_mask")}
    expected = load_file(VERSION_1.with_name("version_1_every_kind_dense.safetensors"))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_version_2_loads(tmp_path):
    model = sf.load(shutil.copytree(VERSION_1.with_name("version_2"), tmp_path / "copy"), model=Mixed())
    expected = load_file(VERSION_1.with_name("version_2_dense.safetensors"))
    assert model.out.layout == "nm"
    model.out = model.out.to_dense()
    torch.testing.assert_close(dict(model.state_dict()), expected, atol=0, rtol=0)
    assert len(list(model.buffers())) == 5
    for name, mask in model.named_buffers():
        assert torch.equal(mask, expected[name.removesuffix("_mask")] != 0)


def with_a_table():
    return nn.Sequential(nn.Embedding(20, 24), *mlp(), nn.Linear(5, 8), nn.Linear(8, 3))


def test_version_3_loads(tmp_path):
    model = sf.load(shutil.copytree(VERSION_1.with_name("version_3"), tmp_path / "copy"), model=with_a_table())
    expected = load_file(VERSION_1.with_name("version_3_output.safetensors"))["output"]
    assert [getattr(layer, "layout", None) for layer in model] == [
        None,
        "nm",
        None,
        "columns",
        None,
        "columns",
        None,
        None,
    ]
    torch.testing.assert_close(model(torch.arange(20)), expected)


def test_version_4_loads(tmp_path):
    model = sf.load(shutil.copytree(VERSION_1.with_name("version_4"), tmp_path / "copy"), model=with_a_table())
    expected = load_file(VERSION_1.with_name("version_4_output.safetensors"))["output"]
    assert [str(layer.precision) for layer in model if hasattr(layer, "precision")] == [
        "int8 weights in groups of 16",
        "bfloat16 weights",
        "int8 weights",
        "int8 weights and int8 inputs",
    ]
    torch.testing.assert_close(model(torch.arange(20)), expected, atol=1e-3, rtol=0)  # an input may round the other way


@pytest.mark.parametrize("name", ["version_4_every_kind", "version_5"])
def test_every_kind_of_record_loads(tmp_path, name):
    model = sf.load(shutil.copytree(VERSION_1.with_name(name), tmp_path / "copy"), every_kind())
    layouts = {key: model[key].layout for key in ("nm", "half_nm", "indices", "trained", "dense")}
    assert layouts == {"nm": "nm", "half_nm": "nm", "indices": "csr", "trained": "columns", "dense": "columns"}
    assert [model[key].precision.weights for key in ("csr", "conv1d")] == ["bfloat16", "int8"]
    assert model["shared"] is model["nm"] and sf.check_masks(model)
    sf.export(model, tmp_path / "export")
    expected = load_file(VERSION_1.with_name("version_4_every_kind_dense.safetensors"))
    torch.testing.assert_close(load_file(tmp_path / "export/model.safetensors"), expected, atol=0, rtol=0)


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize(("pattern", "limit"), [("2:4", 0.54), (0.5, 0.54), (0.9, 0.14), (0.99, 0.02)])
def test_size_on_disk(tmp_path, pattern, limit, compress):
    model = nn.Sequential(nn.Linear(768, 768))
    sf.prune(model, pattern)
    if compress:
        sf.compress(model, rows=512)
    sf.save(model, tmp_path)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < limit * 768 * 768 * 4
    assert_same(sf.load(tmp_path, model=nn.Sequential(nn.Linear(768, 768))), model)


def test_a_weight_too_wide_for_two_byte_columns(tmp_path):
    model = nn.Sequential(nn.Linear(70_000, 2))
    sf.prune(model, 0.999)
    sf.compress(model, layout="csr")
    sf.save(model, tmp_path)
    assert_same(sf.load(tmp_path, model=nn.Sequential(nn.Linear(70_000, 2))), model)


def test_weights_that_training_has_filled_in_keep_their_values_and_their_mask(tmp_path):
    model = mlp()
    sf.prune(model, 0.8)
    model[0].weight.data += 1
    model[2].weight.data[0] = 1
    model[4].weight.data[0] = 0
    sf.save(model, tmp_path)
    assert_same(sf.load(tmp_path, model=mlp()), model)


def test_ties_shared_layers_and_buffers(tmp_path):
    def build():
        shared = nn.Linear(8, 8)
        model = nn.Sequential(nn.Embedding(8, 8), nn.BatchNorm1d(8), shared, shared, nn.Linear(8, 8), nn.GRU(8, 8))
        model[4].weight = model[0].weight
        return model

    model = build()
    model(torch.arange(8))
    sf.prune(model, "2:4", include=["2", "4"])
    sf.compress(model, layout="nm")
    sf.save(model, tmp_path)
    loaded = sf.load(tmp_path, model=build())
    assert_same(loaded, model)
    assert loaded[4].weight is loaded[0].weight
    assert loaded[2] is loaded[3]
    assert torch.equal(loaded(torch.arange(8))[0], model(torch.arange(8))[0])


def test_loading_over_a_model_that_is_compressed_in_another_way(tmp_path):
    model = mlp()
    sf.prune(model, 0.5, include="0")
    sf.save(model, tmp_path)
    assert_same(sf.load(tmp_path, model=compressed_mlp()), model)


def test_a_lone_layer(tmp_path):
    layer = compressed_mlp()[0]
    sf.save(layer, tmp_path)
    assert_same(sf.load(tmp_path, model=nn.Linear(24, 40)), layer)


def test_loading_builds_no_dense_weight(tmp_path):
    class LargestFloat(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.is_floating_point() and not result.is_sparse:
                self.size = max(self.size, 0 if result.is_meta else result.numel())
            return result

    model = nn.Sequential(nn.Linear(768, 768), nn.Linear(768, 768))
    empty = copy.deepcopy(model).to("meta")
    sf.prune(model, 0.9)
    sf.compress(model)
    sf.save(model, tmp_path)
    with LargestFloat() as largest:
        loaded = sf.load(tmp_path, model=empty)
    assert 0 < largest.size < 0.2 * 768 * 768
    assert_same(loaded, model)


def test_a_new_process_computes_the_same(tmp_path):
    model = compressed_mlp()
    sf.save(model, tmp_path)
    source = "import sys, torch, support, sparseframe as sf\n"
    source += "print(sf.load(sys.argv[1], support.mlp())(torch.ones(24)).tolist())"
    assert run_script(source, tmp_path) == str(model(torch.ones(24)).tolist())


def test_an_export_loads_without_sparseframe(tmp_path):
    model, x = compressed_mlp(), torch.randn(3, 24)
    before = snapshot(model)
    sf.export(model, tmp_path)
    plain = mlp()
    plain.load_state_dict(load_file(tmp_path / "model.safetensors"))
    torch.testing.assert_close(plain(x), model(x))
    assert sf.check_sparsity(plain[0].weight, "2:4")
    assert snapshot(model) == before


@pytest.mark.parametrize("function", [sf.save, sf.export])
def test_a_model_without_values_is_refused(tmp_path, function):
    with pytest.raises(sf.CheckpointError, match=r"0\.weight has no values"):
        function(mlp().to("meta"), tmp_path / "new")
    assert not list(tmp_path.iterdir())


def test_a_mask_that_keeps_many_zeros_does_not_inflate_the_file(tmp_path):
    model = nn.Linear(256, 256)
    sf.prune(model, 0.9)
    sf.prune(model, 0.5)
    assert sf.save(model, tmp_path).weight_bytes < 0.18 * model.weight.nbytes
    assert_same(sf.load(tmp_path, model=nn.Linear(256, 256)), model)


def test_a_replaced_layer_cannot_go_on_with_its_random_weights(tmp_path):
    sf.save(compressed_mlp(), tmp_path)
    fresh = mlp()
    alias = fresh[0]
    with alias.register_forward_hook(print), pytest.raises(sf.CheckpointError, match="has hooks"):
        sf.load(tmp_path, model=fresh)
    sf.load(tmp_path, model=fresh)
    with pytest.raises(AttributeError, match="weight"):
        alias(torch.ones(24))
