"""What transformers may do while sparseframe reads a model through it."""

import os

import transformers as hf
from transformers.integrations import hub_kernels

import tiny_models
from sparseframe.model import pretrained
from support import run_script


def test_it_fetches_no_kernels_and_asks_for_no_conversion(tmp_path, monkeypatch):
    tiny_models.gpt2().save_pretrained(tmp_path)
    library, seen = hf.modeling_utils, []
    resolve = library._get_resolved_checkpoint_files

    def watched(*args, **kwargs):
        seen.append((hub_kernels._kernels_enabled(), library.is_env_variable_true("DISABLE_SAFETENSORS_CONVERSION")))
        return resolve(*args, **kwargs)

    monkeypatch.setattr(library, "_get_resolved_checkpoint_files", watched)
    before = dict(os.environ)
    pretrained.from_pretrained(str(tmp_path), None, "float32", None)
    assert seen == [(False, True)] and os.environ == before


def test_importing_a_models_class_fetches_no_kernels():
    script = """
        import kernels

        fetched = []
        kernels.get_kernel = lambda name, **_: fetched.append(name)
        from sparseframe.model import pretrained

        print(pretrained.model_class("GPTNeoForCausalLM").__name__, fetched)
    """
    assert run_script(script) == "GPTNeoForCausalLM []"


def test_a_class_may_start_with_a_small_letter():
    assert pretrained.model_class("xLSTMModel") is hf.xLSTMModel
