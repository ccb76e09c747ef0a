import copy
import json

import pytest
import torch
import transformers

import sparseframe as sf
import tiny_models
from support import run_script

TOKENS = torch.tensor([[2, 5, 7, 3, 9, 4]])
FAMILIES = ["classifier", "masked_lm", "gpt2", "llama", "t5", "vit"]


def logits(model):
    if model.main_input_name == "pixel_values":
        return model(torch.linspace(-1, 1, 768).view(1, 3, 16, 16)).logits
    return model(TOKENS, **({"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {})).logits


def pruned_and_compressed(family):
    model = getattr(tiny_models, family)()
    sf.prune(model, "2:4")
    dense = copy.deepcopy(model)
    sf.compress(model, layout="nm")
    return model, dense


def count_sparse(model):
    return sum(isinstance(module, sf.SparseLinear) for module in model.modules())


@pytest.mark.parametrize("family", FAMILIES)
def test_save_and_load(tmp_path, family):
    model, dense = pruned_and_compressed(family)
    sf.save(model, tmp_path)
    loaded = sf.load(tmp_path)
    assert (type(loaded), loaded.training) == (type(dense), False)
    assert count_sparse(loaded) == count_sparse(model) > 0
    assert torch.equal(logits(loaded), logits(model))
    torch.testing.assert_close(logits(loaded), logits(dense), atol=1e-4, rtol=1e-4)
    if (head := loaded.get_output_embeddings()) is not None:
        assert head.weight is loaded.get_input_embeddings().weight


@pytest.mark.parametrize("family", ["gpt2", "llama", "t5"])
def test_a_loaded_language_model_generates(tmp_path, family):
    model, dense = pruned_and_compressed(family)
    model.generation_config.min_new_tokens = model.generation_config.max_new_tokens = 8
    sf.save(model, tmp_path)
    expected = dense.generate(TOKENS, min_new_tokens=8, max_new_tokens=8)
    assert torch.equal(sf.load(tmp_path).generate(TOKENS), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_export_loads_in_plain_transformers(tmp_path, family):
    model, dense = pruned_and_compressed(family)
    sf.export(model, tmp_path, tokenizer=tiny_models.tokenizer())
    plain, found = type(dense).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(found.values())
    torch.testing.assert_close(plain.state_dict(), dense.state_dict(), atol=0, rtol=0)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).encode("good film") == [2, 4]


def test_a_pruned_tied_head_is_still_tied_after_loading(tmp_path):
    model = tiny_models.gpt2()
    sf.prune(model, "2:4", include=["lm_head"])
    sf.save(model, tmp_path)
    loaded = sf.load(tmp_path)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert torch.equal(loaded.lm_head.weight_mask, model.lm_head.weight_mask)
    assert torch.equal(logits(loaded), logits(model))


def test_loading_leaves_the_random_state_alone(tmp_path):
    sf.save(tiny_models.gpt2(), tmp_path)
    state = torch.get_rng_state()
    sf.load(tmp_path)
    assert torch.equal(torch.get_rng_state(), state)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("name", ["os.system", "pipeline", "AutoConfig", "Nothing"])
def test_the_manifest_can_name_only_a_model_class(tmp_path, name):
    sf.save(tiny_models.gpt2(), tmp_path)
    origin = json.loads((tmp_path / "sparseframe.json").read_text())["transformers"]
    edit_json(tmp_path / "sparseframe.json", transformers=origin | {"architecture": name})
    with pytest.raises(sf.CheckpointError, match="no model class"):
        sf.load(tmp_path)


def test_code_that_comes_with_a_model_is_not_run(tmp_path):
    folder = tmp_path / "model"
    tiny_models.gpt2().save_pretrained(folder)
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(folder / "config.json", model_type="custom", auto_map={"AutoConfig": "custom.Config"})
    (tmp_path / "p.toml").write_text('model.name = "model"\n[[steps]]\nkind = "compress"')
    with pytest.raises(sf.ConfigError, match="custom code"):
        sf.Pipeline.from_toml(tmp_path / "p.toml").run()
    assert not (tmp_path / "ran").exists()


def test_the_core_needs_no_transformers_and_names_the_extra(tmp_path):
    sf.save(tiny_models.gpt2(), tmp_path / "gpt2")
    source = """
        import sys
        sys.modules["transformers"] = None
        import sparseframe as sf, support

        sf.Pipeline([sf.Prune("2:4"), sf.Compress()]).run(support.mlp(), output=sys.argv[1] + "/mlp", measure=False)
        sf.load(sys.argv[1] + "/mlp", support.mlp())
        try:
            sf.load(sys.argv[1] + "/gpt2")
        except sf.SparseframeError as error:
            print(error)
    """
    assert '"hf" extra' in run_script(source, tmp_path)


def test_a_changed_configuration_is_refused_and_a_reformatted_one_is_not(tmp_path):
    model = tiny_models.gpt2()
    sf.save(model, tmp_path)
    edit_json(tmp_path / "config.json")
    assert torch.equal(logits(sf.load(tmp_path)), logits(model))
    edit_json(tmp_path / "config.json", n_head=4)
    with pytest.raises(sf.CheckpointError, match=r"config\.json is not what was saved"):
        sf.load(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    with pytest.raises(sf.CheckpointError, match=r"generation_config\.json is missing"):
        sf.load(tmp_path)


def test_buffers_outside_the_state_come_back_in_their_dtype(tmp_path):
    model = tiny_models.llama().bfloat16()
    sf.save(model, tmp_path)
    torch.testing.assert_close(dict(sf.load(tmp_path).named_buffers()), dict(model.named_buffers()), atol=0, rtol=0)


def test_a_swapped_head_is_noticed_when_saving(tmp_path):
    def build():
        model = tiny_models.classifier()
        model.classifier = torch.nn.Linear(32, 5)
        return model

    model = build()
    assert "load it with model=" in str(sf.save(model, tmp_path))
    with pytest.raises(sf.CheckpointError, match="pass a fresh instance"):
        sf.load(tmp_path)
    assert torch.equal(logits(sf.load(tmp_path, model=build())), logits(model))


@pytest.mark.parametrize("function", [sf.save, sf.export])
def test_a_tokenizer_stays_only_with_its_kind_of_model(tmp_path, function, capfd):
    function(tiny_models.gpt2(), tmp_path, tokenizer=tiny_models.tokenizer())
    function(tiny_models.gpt2(), tmp_path)
    assert (tmp_path / "tokenizer.json").exists()
    function(tiny_models.llama(), tmp_path)
    assert not (tmp_path / "tokenizer.json").exists()
    assert capfd.readouterr() == ("", "")
