import pytest
import torch
import transformers as hf

import sparseframe as sf
import tiny_models
from sparseframe.layers.fused.fusing import unfuse


def classifier():
    sizes = {"num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 64}
    return hf.BertForSequenceClassification(hf.BertConfig(**tiny_models.SIZE | sizes, initializer_range=0.2)).eval()


@pytest.mark.parametrize(
    ("build", "keep", "attentions"),
    [
        (classifier, {"*": 0.5}, [3, 0]),
        (classifier, {"*": 0.5, "*.0.attention.*": 0, "*.1.output.dense": 0}, [2, 0]),
        (classifier, {"*": 0.75, "*.2.attention.*": 0}, [2, 0]),
        (classifier, {"*.attention.*": 0}, [0]),
        (tiny_models.vit, {"*": 0.5}, [2, 0]),
        (tiny_models.llama, {"*": 0.5, "*.0.self_attn.*": 0, "*.1.mlp.*": 0}, [1]),
    ],
)
@pytest.mark.parametrize("count", [1, 2])
@torch.no_grad()
def test_it_gives_what_its_layers_do(build, keep, attentions, count, runs, threads):
    model = build()
    data = tiny_models.batches(model, 2, 5, 70)
    sf.shrink(model, keep, data, batches=2)
    sf.compress(model, weights="int8")
    threads(count)
    batch = data[0]
    if "input_ids" in batch:
        batch["attention_mask"] = torch.arange(70) < torch.tensor([[70], [3], [41], [70], [64]])
    if model.can_generate():
        batch = {"input_ids": batch["input_ids"], "use_cache": False}
    found = model(**batch).logits
    assert runs == attentions
    unfuse(model)
    torch.testing.assert_close(found, model(**batch).logits, atol=2e-4, rtol=0)
