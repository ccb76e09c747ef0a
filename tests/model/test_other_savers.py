"""Other libraries' ways to save give a folder that reloads right, or refuse. So do ours, for their models."""

import copy
import errno
import json
import os
import pickle
import shutil
import stat

import accelerate
import peft
import pytest
import torch
import transformers as hf
from huggingface_hub import PyTorchModelHubMixin
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from torch import nn

import sparseframe as sf
import tiny_models
from sparseframe.checkpoint.folder import digest
from support import mlp, run_script, snapshot

IDS = torch.randint(2, 16, (3, 7), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def logits(model):
    return model.eval()(IDS, **{"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}).logits


def sparse(model):
    sf.prune(model, "2:4")
    sf.compress(model, layout="nm")


def int8_and_quantized(model):
    sf.prune(model, 0.8)
    sf.compress(model, weights="int8")
    sf.quantize(model)


def fixed_channels(model):
    sf.sparsify_activations(model, 0.5, "channels", tiny_models.batches(model))
    sf.compress(model)


CHANGES = {
    "sparse": sparse,
    "int8 and quantized": int8_and_quantized,
    "fixed channels": fixed_channels,
    "only a part": lambda model: sparse(next(model.children()) if model.base_model is not model else model.encoder),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("make", [tiny_models.classifier, tiny_models.gpt2, tiny_models.llama, tiny_models.t5])
def test_save_pretrained_reloads_right(tmp_path, make, change):
    change(model := make())
    keys = list(model.state_dict())
    model.save_pretrained(tmp_path / "own")
    model.save_pretrained(tmp_path / "given", state_dict=model.state_dict())
    for name in "own", "given":
        reloaded, found = type(model).from_pretrained(tmp_path / name, output_loading_info=True)
        assert not found["missing_keys"] and not found["unexpected_keys"]
        torch.testing.assert_close(logits(reloaded), logits(model), atol=1e-4, rtol=1e-4)
    assert list(model.state_dict()) == keys


@pytest.mark.parametrize(
    "change",
    [
        lambda model: sf.compress(model, weights="int8", activations="int8"),
        lambda model: sf.sparsify_activations(model, "2:4"),
        lambda model: (sf.sparsify_activations(model, "2:4"), sf.compress(model)),
    ],
)
def test_what_no_weight_can_hold_is_refused_before_anything_is_written(tmp_path, change):
    change(model := tiny_models.classifier())
    with pytest.raises(sf.CheckpointError, match=r"would lose the .*sf\.save"):
        model.save_pretrained(tmp_path / "out")
    assert not (tmp_path / "out").exists()
    sf.export(model, tmp_path / "out")


def test_a_process_that_only_unpickles_the_model_saves_it_right(tmp_path):
    sparse(model := tiny_models.classifier())
    (tmp_path / "model.pickle").write_bytes(pickle.dumps(model))
    run_script("import pickle; pickle.load(open('model.pickle', 'rb')).save_pretrained('out')", cwd=tmp_path)
    torch.testing.assert_close(logits(type(model).from_pretrained(tmp_path / "out")), logits(model), atol=1e-4, rtol=0)


class Shared(nn.Sequential, PyTorchModelHubMixin):
    def __init__(self):
        super().__init__(*mlp())


@torch.no_grad()
def test_the_hubs_mixin_reloads_right(tmp_path):
    sparse(model := Shared())
    model.save_pretrained(tmp_path)
    x = torch.randn(4, 24)
    torch.testing.assert_close(Shared.from_pretrained(tmp_path)(x), model(x))


def test_a_trainer_resumes_a_compressed_model_from_its_dense_checkpoint(tmp_path):
    sparse(start := tiny_models.classifier())
    rows = [{"input_ids": ids, "labels": k % 2} for k, ids in enumerate(IDS)]

    def trained(**resuming):
        settings = hf.TrainingArguments(
            tmp_path, max_steps=4, save_steps=2, learning_rate=0.01, use_cpu=True, report_to=[], disable_tqdm=True
        )
        hf.Trainer(model := copy.deepcopy(start), settings, train_dataset=rows).train(**resuming)
        return logits(model)

    whole = trained()
    torch.testing.assert_close(trained(resume_from_checkpoint=str(tmp_path / "checkpoint-2")), whole)
    assert not torch.allclose(whole, logits(start), atol=0.01)


@pytest.mark.parametrize("settings", [{"layout": "csr"}, {"weights": "int8"}])
def test_a_dense_state_that_does_not_fit_is_never_ignored(settings):
    sf.prune(model := mlp(), 0.8)
    sf.compress(model, **settings)
    with pytest.raises(RuntimeError, match=r"0\.weight does not fit"):
        model.load_state_dict(mlp().state_dict(), strict=False)


def assert_same_embedder(folder, model):
    reloaded, texts = SentenceTransformer(str(folder), device="cpu"), tiny_models.texts()
    assert reloaded.max_seq_length == 6
    found, expected = (each.encode(texts, convert_to_tensor=True) for each in (reloaded, model))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(found.norm(dim=1), torch.ones(len(texts)))


@pytest.mark.parametrize("change", [sparse, int8_and_quantized])
def test_a_sentence_transformer_is_saved_and_exported_whole(tmp_path, change):
    change(model := tiny_models.embedder(tmp_path / "source"))
    model.save(str(tmp_path / "saved"))
    sf.export(model, tmp_path / "exported")
    sf.save(model, tmp_path / "checkpoint")
    sf.export(sf.load(tmp_path / "checkpoint", SentenceTransformer(str(tmp_path / "source"))), tmp_path / "again")
    for name in "saved", "exported", "again":
        assert_same_embedder(tmp_path / name, model)


def test_a_sentence_transformers_folder_keeps_its_modules_through_every_step(tmp_path):
    sf.prune((expected := tiny_models.embedder(tmp_path / "source"))[0].auto_model, "2:4")
    (tmp_path / "p.toml").write_text(
        'model.name = "source"\nsteps = [{kind = "prune", pattern = "2:4"}]\noutput = {path = "out", export = "first"}'
    )
    sf.Pipeline.from_toml(tmp_path / "p.toml").run(measure=False)
    sf.prune(bare := hf.AutoModel.from_pretrained(tmp_path / "source"), "2:4")
    tokenizer = tiny_models.tokenizer()  # which has no limit of its own
    sf.export(bare, tmp_path / "second", tokenizer=tokenizer)
    loaded = sf.load(tmp_path / "out")
    for gone in "source", "out":
        shutil.rmtree(tmp_path / gone)
    sf.export(loaded, tmp_path / "third", tokenizer=tokenizer)
    for name in "first", "second", "third":
        assert_same_embedder(tmp_path / name, expected)

    sf.export(tiny_models.classifier(), tmp_path / "third")
    assert not (tmp_path / "third/modules.json").exists()


def halved_attention(module, query, key, value, attention_mask, **kwargs):
    return (value / 2).transpose(1, 2), None


def with_custom_attention(model):
    hf.AttentionInterface.register("halved", halved_attention)
    model.set_attn_implementation("halved")


ALTERATIONS = {
    "halved": with_custom_attention,
    "replaced by Tanh": lambda model: setattr(model.model.layers[0].mlp, "act_fn", nn.Tanh()),
    "variance_epsilon": lambda model: setattr(model.model.norm, "variance_epsilon", 0.5),
    "inv_freq": lambda model: model.model.rotary_emb.inv_freq.mul_(2),
    "scaling": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 1),
    "forward of its own": lambda model: setattr(model.model.norm, "forward", torch.tanh),
}


@pytest.mark.parametrize("cause", ALTERATIONS)
def test_a_model_that_its_configuration_would_not_rebuild_is_not_rebuilt(tmp_path, cause):
    model, fresh = tiny_models.llama(), tiny_models.llama()
    for each in model, fresh:
        ALTERATIONS[cause](each)
    sf.prune(model, "2:4")
    assert cause in str(sf.save(model, tmp_path))
    with pytest.raises(sf.CheckpointError, match="pass a fresh instance"):
        sf.load(tmp_path)
    assert torch.equal(logits(sf.load(tmp_path, fresh)), logits(model))
    with pytest.warns(UserWarning, match=f"will give another model.*{cause}"):
        sf.export(model, tmp_path / "export")


def test_changed_sizes_and_switches_are_named(tmp_path):
    resnet, llama = tiny_models.resnet(), tiny_models.llama()
    resnet.resnet.embedder.embedder.convolution.stride = 1, 1
    llama.model.layers[0].self_attn.is_causal = False
    assert "convolution.stride has been changed" in str(sf.save(resnet, tmp_path / "a"))
    assert "does not hold model.layers.0.self_attn.is_causal" in str(sf.save(llama, tmp_path / "b"))


def test_a_model_that_changes_itself_as_it_runs_is_still_rebuilt(tmp_path):
    model = hf.BigBirdForMaskedLM(hf.BigBirdConfig(**tiny_models.SIZE, intermediate_size=48))
    expected = logits(model)
    sf.save(model, tmp_path)
    assert torch.equal(logits(sf.load(tmp_path)), expected)


def speech_model():
    """Its positions are a convolution with a parametrization, for which torch makes up a class each time."""
    convolutions = {"conv_dim": [8], "conv_stride": [20], "conv_kernel": [20], "num_conv_pos_embeddings": 16}
    config = hf.Wav2Vec2Config(**tiny_models.SIZE, **convolutions, intermediate_size=48)
    return hf.Wav2Vec2ForCTC(config), torch.randn(2, 200)


def detector():
    """It has SDPA, and its backbone has not."""
    backbone = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_features=["stage2"])
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
    config = hf.DetrConfig(backbone_config=backbone, d_model=32, num_queries=4, **sizes)
    return hf.DetrForObjectDetection(config), torch.randn(2, 3, 32, 32)


@pytest.mark.parametrize("build", [speech_model, detector])
@torch.no_grad()
def test_a_model_with_unusual_parts_is_rebuilt(build, tmp_path):
    model, x = build()
    expected = model.eval()(x).logits
    sf.save(model, tmp_path)
    assert torch.equal(sf.load(tmp_path)(x).logits, expected)


def test_saving_only_adapters_is_never_taken_for_saving_the_model(tmp_path):
    wrapped = peft.get_peft_model(tiny_models.llama(), peft.LoraConfig(target_modules=["q_proj"]))
    sparse(wrapped)
    (native := tiny_models.llama()).add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    sparse(native)
    for each in wrapped, native:
        with pytest.warns(UserWarning, match=r"only the adapters.*sf\.save"):
            each.save_pretrained(tmp_path / "adapters")
    with pytest.raises(sf.CheckpointError, match="only this model's adapters"):
        sf.export(native, tmp_path / "export")


def test_accelerates_files_reload_right(tmp_path):
    accelerator = accelerate.Accelerator(cpu=True)
    sparse(model := tiny_models.classifier())
    accelerator.save_model(model, tmp_path)
    model.config.save_pretrained(tmp_path)
    torch.testing.assert_close(logits(type(model).from_pretrained(tmp_path)), logits(model), atol=1e-4, rtol=0)


def test_hooks_that_are_not_saved_are_named(tmp_path):
    model = tiny_models.llama()
    model(IDS, labels=IDS, output_hidden_states=True)
    assert sf.save(model, tmp_path).notes == ()
    model.model.norm.register_forward_hook(lambda module, args, output: 2 * output)
    assert "hooks of model.norm are not saved" in str(sf.save(model, tmp_path))


def with_buffer(tensor):
    model = mlp()
    model.register_buffer("extra", tensor)
    return model


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", sorted({d for d in vars(torch).values() if isinstance(d, torch.dtype)}, key=str))
def test_a_buffer_of_any_dtype_comes_back_or_is_refused(tmp_path, dtype):
    if "qint" in str(dtype) or "quint" in str(dtype):
        pytest.skip("such a tensor is no view of bytes")
    content = torch.arange(32, dtype=torch.uint8) % 2
    try:
        sf.save(with_buffer(content.view(dtype)), tmp_path)
    except sf.CheckpointError as error:
        assert f"extra is {dtype}" in str(error) and not list(tmp_path.iterdir())
    else:
        assert torch.equal(sf.load(tmp_path, with_buffer((0 * content).view(dtype))).extra.view(torch.uint8), content)


def test_a_lazily_conjugated_buffer_comes_back(tmp_path):
    model = with_buffer(torch.randn(4, dtype=torch.complex64).conj())
    sf.save(model, tmp_path)
    assert torch.equal(sf.load(tmp_path, with_buffer(torch.zeros(4, dtype=torch.complex64))).extra, model.extra)


def square_layers():
    return nn.Sequential(*(nn.Linear(16, 16) for _ in range(3)))


def edit_manifest(folder, edit):
    manifest = json.loads((folder / "sparseframe.json").read_text())
    edit(manifest)
    (folder / "sparseframe.json").write_text(json.dumps(manifest))


def flip(manifest):
    manifest["weights"]["0.weight"]["settings"]["transposed"] = True


@pytest.mark.parametrize(
    "edit",
    [
        flip,
        lambda manifest: manifest["weights"]["1.weight"]["settings"]["precision"].update(activations="int8"),
        lambda manifest: manifest["filters"]["2"][0].update(pattern="1:4"),
        lambda manifest: manifest["masks"].clear(),
    ],
)
def test_an_edited_manifest_does_not_load_as_another_model(tmp_path, edit):
    sf.prune(model := square_layers(), "2:4")
    sf.compress(model, weights="int8", include="1")
    sf.sparsify_activations(model, "2:4", include="2")
    sf.save(model, tmp_path)
    edit_manifest(tmp_path, lambda manifest: None)  # other spacing is no edit
    sf.load(tmp_path, square_layers())
    edit_manifest(tmp_path, edit)
    before = snapshot(fresh := square_layers())
    with pytest.raises(sf.CheckpointError):
        sf.load(tmp_path, fresh)
    assert snapshot(fresh) == before


def test_a_flipped_weight_is_caught_without_the_checksum_too(tmp_path):
    sf.prune(model := square_layers(), "2:4")
    sf.save(model, tmp_path)
    weights = tmp_path / "sparseframe.safetensors"
    save_file({key: tensor.clone() for key, tensor in load_file(weights).items()}, weights)
    edit_manifest(tmp_path, lambda manifest: manifest["files"].update({weights.name: digest(weights)}))
    sf.load(tmp_path, square_layers())
    edit_manifest(tmp_path, flip)
    with pytest.raises(sf.CheckpointError, match="transposed"):
        sf.load(tmp_path, square_layers())


def refusing(code, original=None):
    """With an `original`, it refuses only folders."""

    def call(target, *args, **kwargs):
        if original is not None and not stat.S_ISDIR(os.fstat(target).st_mode):
            return original(target, *args, **kwargs)
        raise OSError(code, os.strerror(code))

    return call


@pytest.mark.parametrize(
    ("name", "stand_in"),
    [
        ("chmod", refusing(errno.EPERM)),
        ("chmod", refusing(errno.ENOTSUP)),
        ("fsync", refusing(errno.EINVAL, os.fsync)),
        ("fsync", refusing(errno.ENOTSUP)),
    ],
)
def test_a_network_share_takes_a_whole_run(tmp_path, monkeypatch, name, stand_in):
    monkeypatch.setattr(os, name, stand_in)
    steps, x = [sf.Prune("2:4", "wanda"), sf.Recover(steps=2)], torch.randn(8, 24)
    report = sf.Pipeline(steps).run(mlp(), [x], output=tmp_path / "out", measure=False)
    assert not report.notes and torch.equal(sf.load(tmp_path / "out", mlp())(x), report.model(x))


def test_data_that_does_not_reach_the_disk_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", refusing(errno.EIO))
    with pytest.raises(sf.CheckpointError, match="Input/output error"):
        sf.save(mlp(), tmp_path / "out")


@pytest.mark.parametrize("function", [sf.save, sf.export])
def test_a_tokenizer_that_cannot_be_written_leaves_the_earlier_files(tmp_path, function):
    class Full:
        def save_pretrained(self, folder):
            raise Exception("No space left on device (os error 28)")

    function(mlp(), tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(sf.CheckpointError, match=r"cannot write the tokenizer.*No space left"):
        function(mlp(), tmp_path, tokenizer=Full())
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("make", [tiny_models.t5, tiny_models.llama, tiny_models.masked_lm])
def test_tying_packed_weights_again_changes_nothing(make):
    int8_and_quantized(model := make())
    expected = logits(model)
    model.tie_weights()
    assert torch.equal(logits(model), expected)


def test_a_float_weight_cannot_be_tied_to_a_packed_one():
    sf.compress(model := tiny_models.llama(), weights="int8", exclude="*.embed_tokens")
    with pytest.raises(sf.TensorError, match=r"lm_head\.weight cannot be tied"):
        model.tie_weights()
