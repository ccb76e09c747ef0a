"""A plugin's kind of layer is built, saved, loaded, exported and reported like the built-in ones."""

import copy
import pickle

import attrs
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import sparseframe as sf
import tiny_models
from sparseframe import testing
from support import actions, mlp, plugin, snapshot


class Signs(sf.CompressedLayer):
    """Each weight of a linear layer or a convolution is plus or minus one scale."""

    format = "signs"

    def __init__(self, module, signs, scale):
        super().__init__(module)
        self.register_buffer("signs", signs)
        self.scale = scale
        self.geometry = [getattr(module, key, None) for key in ("stride", "padding", "dilation", "groups")]

    def forward(self, x):
        weight = self.signs.to(x.dtype) * self.scale
        if weight.dim() == 2:
            return nn.functional.linear(x, weight, self.bias)
        return nn.functional.conv2d(x, weight, self.bias, *self.geometry)

    @classmethod
    def build(cls, module):
        if module.weight.numel() < 100:
            raise sf.PatternError("too small")
        return cls(module, module.weight.sign().to(torch.int8), float(module.weight.abs().mean()))

    def encode(self):
        return sf.StoredWeight(tensors={"signs": self.signs}, settings={"scale": self.scale})

    @classmethod
    def decode(cls, stored):
        signs = stored.tensors.get("signs")
        if signs is None or (signs.shape, signs.dtype) != (stored.shape, torch.int8):
            raise sf.TensorError("its signs are damaged")
        return signs * stored.settings["scale"]

    @classmethod
    def restore(cls, module, stored):
        cls.decode(stored)
        return cls(module, stored.tensors["signs"], stored.settings["scale"])


def offer(registry, target=Signs):
    registry.register(plugin(layer_formats=[sf.LayerFormat(name="signs", summary="", target=target)]), "mine")


def network():
    return nn.Sequential(nn.Conv2d(4, 8, 3, stride=2, groups=2), nn.Flatten(), nn.Linear(32, 8), nn.Linear(8, 2))


IMAGES = torch.randn(3, 4, 5, 5, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_whole_way(registry, tmp_path, dtype):
    offer(registry)
    model = network().to(dtype)
    sf.prune(model, "2:4", include="2")
    expected = copy.deepcopy(model)
    for layer in expected[0], expected[2]:
        layer.weight.data = layer.weight.sign() * float(layer.weight.detach().abs().mean())
    report = sf.compress(model, format="signs")
    assert actions(report, "skipped") == {"3": "too small"} and "Compressed 2 layers (signs, " in str(report)
    x = IMAGES.to(dtype)
    torch.testing.assert_close(model(x), expected(x))

    sf.save(model, tmp_path / "saved")
    with torch.device("meta"):
        fresh = network()
    for other in sf.load(tmp_path / "saved", fresh), sf.load(tmp_path / "saved", copy.deepcopy(model)):
        assert (type(other[0]), other[0].weight.dtype) == (Signs, dtype) and torch.equal(other(x), model(x))
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), model(x))
    sf.export(model, tmp_path / "plain")
    torch.testing.assert_close(load_file(tmp_path / "plain/model.safetensors"), dict(expected.state_dict()))
    assert (model[0].to_dense().stride, list(model[2].to_dense().buffers())) == ((2, 2), [])
    assert actions(sf.compress(model, weights="int8"), "skipped") == dict.fromkeys("02", "already compressed")


def test_a_transformers_model_is_rebuilt_and_its_head_is_left_alone(registry, tmp_path):
    offer(registry)
    model = tiny_models.classifier()
    assert "an output head" in actions(sf.compress(model, format="signs"), "skipped")["classifier"]
    tokens = torch.arange(6)[None]
    sf.save(model, tmp_path / "saved")
    assert torch.equal(sf.load(tmp_path / "saved")(tokens).logits, model(tokens).logits)
    model.save_pretrained(tmp_path / "plain")
    torch.testing.assert_close(type(model).from_pretrained(tmp_path / "plain")(tokens).logits, model(tokens).logits)


def test_sparse_inputs_stay(registry, tmp_path):
    offer(registry)
    sf.sparsify_activations(model := mlp(), "2:4")
    sf.compress(model, format="signs")
    sf.save(model, tmp_path)
    x = torch.randn(2, 24)
    assert torch.equal(sf.load(tmp_path, mlp())(x), model(x))
    torch.testing.assert_close(
        model[0](x), nn.functional.linear(x * sf.create_mask(x, "2:4"), model[0].weight, model[0].bias)
    )


def test_a_pipeline_reports_it(registry, tmp_path):
    offer(registry)
    pipeline = sf.Pipeline([sf.Compress(format="signs")])
    assert [weight.form for weight in pipeline.dry_run(network(), [IMAGES]).weights][:2] == ["signs, float32"] * 2
    report = pipeline.run(network(), [IMAGES], html=tmp_path / "report.html")
    assert report.quality[-1].after > 0 and "signs, float32" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"format": "sings"}, 'Did you mean "signs"'),
        ({"format": "signs", "weights": "int8"}, "leave out weights"),
        ({"format": "signs", "options": {"a": 1}}, "takes no options"),
        ({"options": {"a": 1}}, "they need format"),
        ({"format": "quantized"}, "made by quantize"),
    ],
)
def test_wrong_arguments(registry, arguments, message):
    offer(registry)
    before = snapshot(model := mlp())
    with pytest.raises(sf.SparseframeError, match=message):
        sf.compress(model, **arguments)
    assert snapshot(model) == before


def with_sparse_inputs():
    sf.sparsify_activations(model := mlp(), 0.5, "top_k")
    return model


@pytest.mark.parametrize(("name", "build"), [("sparse", mlp), ("low_precision", mlp), ("columns", with_sparse_inputs)])
def test_the_built_in_formats_conform(name, build):
    assert testing.check_layer_format(name, build, torch.randn(3, 24)) is None


def with_child(cls, module):
    layer = Signs.build(module)
    layer.child = nn.Identity()
    return layer


def decode_anything(cls, stored):
    return stored.tensors["signs"] * stored.settings["scale"]


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"forward": lambda self, x: 2 * Signs.forward(self, x)}, "compute what its dense weight does"),
        ({"build": classmethod(with_child)}, "not in submodules"),
        ({"format": "other"}, 'with format = "signs"'),
        ({"decode": classmethod(decode_anything)}, "must raise TensorError if signs is missing"),
        (
            {"encode": lambda self: attrs.evolve(Signs.encode(self), settings={"scale": torch.tensor(self.scale)})},
            "JSON",
        ),
        (
            {"restore": classmethod(lambda cls, module, stored: cls(module, stored.tensors["signs"], 1))},
            "load as it was",
        ),
    ],
)
def test_broken_formats_fail_the_check(registry, methods, message):
    offer(registry, type("Broken", (Signs,), methods))
    with pytest.raises(sf.PluginError, match=message):
        testing.check_layer_format("signs", network, IMAGES)


def test_reports_name_the_pattern_and_not_the_kernel():
    sf.prune(model := nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256)), "2:4", include="0")
    report = sf.compress(model, weights="int8", layout="nm")
    assert (
        [layer.form for layer in report.layers] == [layer.describe() for layer in model] == ["2:4, int8", "dense, int8"]
    )
    assert "(2:4, int8; dense, int8)" in str(report) and f">{model[0].layout}<" not in report._repr_html_()


def test_a_dense_state_is_taken_only_if_it_is_the_layers_own(registry):
    offer(registry)
    sf.compress(model := network(), format="signs")
    dense = {"2.weight": model[2].to_dense().weight, "2.bias": torch.ones(8)}
    assert "2.signs" not in model.load_state_dict(dense, strict=False).missing_keys
    assert torch.equal(model[2].bias, torch.ones(8))
    with pytest.raises(RuntimeError, match="does not fit the compressed layer"):
        model.load_state_dict({"2.weight": torch.randn(8, 32)}, strict=False)


def test_a_weight_that_decodes_to_another_shape_is_not_exported(registry, tmp_path):
    class Flat(Signs):
        @classmethod
        def decode(cls, stored):
            return super().decode(stored).flatten()

    offer(registry, Flat)
    sf.compress(model := network(), format="signs")
    with pytest.raises(sf.PluginError, match="must decode a weight of"):
        sf.export(model, tmp_path / "plain")
    assert not (tmp_path / "plain").exists()


def test_two_plugins_may_use_one_name(registry, tmp_path):
    offer(registry)
    registry.register(plugin(layer_formats=[sf.LayerFormat(name="signs", summary="", target=Signs)]), "theirs")
    sf.compress(model := network(), format="theirs:signs")
    sf.save(model, tmp_path)
    assert torch.equal(sf.load(tmp_path, network())(IMAGES), model(IMAGES))
    assert '"theirs:signs"' in (tmp_path / "sparseframe.json").read_text()
