"""What transformers may do while sparseframe reads a model through it."""

import os

import transformers as hf
from transformers.integrations import hub_kernels

import tiny_models
from sparseframe.model import pretrained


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
