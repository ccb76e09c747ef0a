"""Random Hugging Face models of a few thousand weights, and a tokenizer for them."""

import tokenizers
import torch
import transformers as hf

WORDS = "[PAD] [UNK] good bad film plot cast the a is was and very not dull great".split()  # noqa: SIM905
SIZE = {"vocab_size": len(WORDS), "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def tokenizer():
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: k for k, word in enumerate(WORDS)}, "[UNK]"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]", unk_token="[UNK]")


def piece_tokenizer():
    """BERT's, in which "films" and "plots" are two tokens."""
    words = [*WORDS[:2], "[CLS]", "[SEP]", "[MASK]", "##s", *WORDS[2:12]]
    return hf.BertTokenizer({word: k for k, word in enumerate(words)})


def bert(head, **settings):
    config = hf.BertConfig(**SIZE, intermediate_size=48, initializer_range=0.5, **settings)
    return getattr(hf, f"Bert{head}")(config).eval()


def classifier():
    config = hf.BertConfig(**SIZE, intermediate_size=48, id2label={0: "NEGATIVE", 1: "POSITIVE"}, initializer_range=0.5)
    return hf.BertForSequenceClassification(config).eval()


def masked_lm():
    return hf.BertForMaskedLM(hf.BertConfig(**SIZE, intermediate_size=48)).eval()


def gpt2():
    config = hf.GPT2Config(**SIZE, n_positions=32, bos_token_id=0, eos_token_id=0, initializer_range=0.2)
    return hf.GPT2LMHeadModel(config).eval()


def llama():
    config = hf.LlamaConfig(**SIZE, intermediate_size=48, tie_word_embeddings=True, initializer_range=0.2)
    return hf.LlamaForCausalLM(config).eval()


def t5():
    config = hf.T5Config(vocab_size=len(WORDS), d_model=32, d_kv=8, d_ff=48, num_layers=1, decoder_start_token_id=0)
    return hf.T5ForConditionalGeneration(config).eval()


def vit():
    config = hf.ViTConfig(**SIZE, intermediate_size=48, image_size=16, patch_size=8)
    return hf.ViTForImageClassification(config).eval()


def albert():
    return hf.AlbertForMaskedLM(hf.AlbertConfig(**SIZE, intermediate_size=48, embedding_size=16)).eval()


def mixtral():
    config = hf.MixtralConfig(**SIZE, intermediate_size=48, num_key_value_heads=2, num_local_experts=2)
    return hf.MixtralForCausalLM(config).eval()


def qwen_with_sliding_window():
    config = hf.Qwen2Config(
        **SIZE | {"num_hidden_layers": 3},
        intermediate_size=48,
        num_key_value_heads=2,
        use_sliding_window=True,
        sliding_window=3,
        max_window_layers=1,
        initializer_range=0.2,
    )
    return hf.Qwen2ForCausalLM(config).eval()


def gemma():
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3}
    config = hf.Gemma3TextConfig(**SIZE, **layers, intermediate_size=48, num_key_value_heads=1, head_dim=16)
    return hf.Gemma3ForCausalLM(config).eval()


def opt():
    return hf.OPTForCausalLM(hf.OPTConfig(**SIZE, ffn_dim=48, word_embed_proj_dim=16, init_std=0.2)).eval()


def deep_t5():
    config = hf.T5Config(vocab_size=len(WORDS), d_model=32, d_kv=8, d_ff=48, num_layers=3, decoder_start_token_id=0)
    return hf.T5ForConditionalGeneration(config).eval()


def resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 1], num_labels=3)
    return hf.ResNetForImageClassification(config).eval()


def whisper():
    sizes = {"d_model": 32, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "num_mel_bins": 8, "max_source_positions": 10}
    counts = {f"{part}_{what}": 2 for part in ("encoder", "decoder") for what in ("layers", "attention_heads")}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 0, "decoder_start_token_id": 1}
    config = hf.WhisperConfig(
        vocab_size=len(WORDS), max_target_positions=12, begin_suppress_tokens=None, **sizes, **counts, **tokens
    )
    return hf.WhisperForConditionalGeneration(config).eval()


def embedder(folder, **settings):
    """A saved SentenceTransformer that reads six tokens, and projects and normalizes the first."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    hf.BertModel(hf.BertConfig(**SIZE, intermediate_size=48, initializer_range=0.3)).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    parts = modules.Pooling(32, "cls"), modules.Dense(32, 16), modules.Normalize()
    model = SentenceTransformer(
        modules=[modules.Transformer(str(folder), max_seq_length=6), *parts], device="cpu", **settings
    )
    model.save(str(folder), create_model_card=False)
    return model.eval()


def texts(count=24):
    generator = torch.Generator().manual_seed(count)
    rows = (torch.randint(2, len(WORDS), (3 + k % 7,), generator=generator) for k in range(count))
    return [" ".join(WORDS[word] for word in row) for row in rows]


def batches(model, count=3, rows=4, length=9):
    """Random inputs for any of these models, without padding."""
    if model.main_input_name == "pixel_values":
        return [{"pixel_values": torch.randn(rows, 3, 16, 16)} for _ in range(count)]
    names = ["input_ids", "decoder_input_ids"] if model.config.is_encoder_decoder else ["input_ids"]
    return [{name: torch.randint(2, len(WORDS), (rows, length)) for name in names} for _ in range(count)]
