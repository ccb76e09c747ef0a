"""What llama.cpp makes of `sf.export(format="gguf")`: python benchmarks/gguf_export.py FOLDER [MODEL]

FOLDER holds the text that docs/benchmarks.md lists, and `import llama_cpp` must work.
"""

import argparse
import tempfile
from pathlib import Path

import llama_cpp
import torch
import transformers as hf

import sparseframe as sf
from harness import print_machine, print_table
from quality import SMOL, perplexity, windows

SMALL = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "initializer_range": 0.1}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32}
RANDOM = {
    "Llama with biases and Llama 3's positions": (
        hf.LlamaForCausalLM,
        {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True},
    ),
    "Mistral": (hf.MistralForCausalLM, {}),
    "Qwen2": (hf.Qwen2ForCausalLM, {}),
    "Qwen3": (hf.Qwen3ForCausalLM, {"head_dim": 64}),
}


def opened(model, folder, tokenizer=None):
    report = sf.export(model, folder, format="gguf", tokenizer=tokenizer)
    threads = dict.fromkeys(["n_threads", "n_threads_batch"], torch.get_num_threads())
    return llama_cpp.Llama(f"{folder}/model.gguf", n_ctx=512, logits_all=True, verbose=False, **threads), report


def logits(peer, tokens):
    peer.reset()
    peer.eval(tokens[0].tolist())
    return torch.tensor(peer.scores[: tokens.shape[1]])


def random_models():
    for label, (kind, settings) in RANDOM.items():
        model = kind(kind.config_class(**SMALL | settings)).eval()
        for vector in (parameter for parameter in model.parameters() if parameter.dim() == 1):
            vector.add_(0.2 * torch.randn_like(vector))
        tokens = torch.randint(256, (1, 100))
        with tempfile.TemporaryDirectory() as folder:
            found, expected = logits(opened(model, folder)[0], tokens), model(tokens).logits[0]
        yield label, f"{(found - expected).norm() / expected.norm():.2%}"


def real_model(data, name, weights):
    test = windows(data / "wikitext2-test.txt", 16, name)
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    sf.compress(model, weights=weights)
    model = sf.quantize(model).model
    with tempfile.TemporaryDirectory() as folder:
        peer, report = opened(model, folder, tokenizer)
        losses = [torch.nn.functional.cross_entropy(logits(peer, window)[:-1], window[0, 1:]) for window in test]
        lines = (data / "wikitext2-test.txt").read_text().splitlines(keepends=True)
        same = sum(peer.tokenize(line.encode(), special=True) == tokenizer(line)["input_ids"] for line in lines)
    print(f"{name} in {weights}, {report.weight_bytes / 1e6:.0f} MB: the same tokens for {same} of {len(lines)} lines")
    print(f"perplexity: ours {perplexity(model, test):.2f}, llama.cpp's {torch.stack(losses).mean().exp():.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("model", nargs="?", default=SMOL)
    arguments = parser.parse_args()
    print_machine()
    torch.manual_seed(0)
    with torch.no_grad():
        print_table(["A small random model in float32", "Error of llama.cpp's logits"], random_models())
        for weights in "int8", "int4":
            real_model(arguments.folder, arguments.model, weights)
