"""Language models with a cache, against their own dense forward."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf

import sparseframe as sf
import tiny_models
from layers.fused.blocks import assert_close, padding, pair, stirred
from sparseframe.layers.fused.decoder import matmuls, program, recognition
from sparseframe.layers.fused.fusing import unfuse
from sparseframe_layouts.csr import WINDOW

TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
SIZE = tiny_models.SIZE | TOKENS | {"intermediate_size": 44, "initializer_range": 0.2}
GROUPED = SIZE | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 12}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5}
DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 24}
CAPPED_LOGITS = {"final_logit_softcapping": 30.0, "attn_logit_softcapping": None}
FAMILIES = {
    "llama": (hf.LlamaForCausalLM, GROUPED),
    "dynamic rope": (hf.LlamaForCausalLM, GROUPED | DYNAMIC),
    "mistral": (hf.MistralForCausalLM, GROUPED | {"sliding_window": 6}),
    "qwen2": (hf.Qwen2ForCausalLM, GROUPED | {"vocab_size": 7}),
    "qwen3": (hf.Qwen3ForCausalLM, GROUPED),
    "gemma": (hf.GemmaForCausalLM, GROUPED),
    "gemma2": (hf.Gemma2ForCausalLM, GROUPED | ALTERNATING | CAPPED_LOGITS),
    "gemma3": (hf.Gemma3ForCausalLM, GROUPED | ALTERNATING),
    "phi": (hf.PhiForCausalLM, SIZE),
    "phi3": (hf.Phi3ForCausalLM, GROUPED),
    "gpt2": (hf.GPT2LMHeadModel, tiny_models.SIZE | TOKENS | {"n_positions": 64, "initializer_range": 0.2}),
    "neox": (hf.GPTNeoXForCausalLM, SIZE),
    "granite": (hf.GraniteForCausalLM, GROUPED | {"embedding_multiplier": 3.0, "logits_scaling": 8.0}),
}
ONE_CALL = "takes one call of the kernels for each token"


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def replays(monkeypatch):
    """The shape of the tokens in each call of the kernels for a few."""
    found = []
    run = program.RowProgram.run
    monkeypatch.setattr(program.RowProgram, "run", lambda *a: found.append(tuple(a[1].shape[:2])) or run(*a))
    return found


def built(family="llama", **settings):
    kind, usual = FAMILIES[family]
    return kind(kind.config_class(**usual | settings))


def prompts(*lengths):
    is_real = padding(lengths, "left")
    return {"input_ids": torch.randint(2, 7, is_real.shape) * is_real, "attention_mask": is_real.long()}


def assert_same_generation(model, dense, batch, new=6, **options):
    options |= {"max_new_tokens": new, "output_logits": True, "return_dict_in_generate": True}
    results = []
    for each in model, dense:
        torch.manual_seed(0)
        results.append(each.generate(**batch, **options))
    assert_close(*(each.logits for each in results))
    assert torch.equal(*(each.sequences for each in results))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_token_takes_one_call(family, runs, replays, threads):
    dense, model, report = pair(built(family))
    assert ONE_CALL in str(report)
    for count, lengths in (1, [3]), (2, [21]), (2, [2, 7]), (2, [40, 3, 21]):
        threads(count)
        replays.clear(), runs.clear()
        assert_same_generation(model, dense, prompts(*lengths))
        shape = len(lengths), max(lengths)
        is_few = shape[0] * shape[1] <= 16
        assert (replays, runs) == ([shape] * is_few + [(shape[0], 1)] * 5, [2] * (not is_few))


def test_capped_scores(runs, replays):
    dense, model, report = pair(built("gemma2", attn_logit_softcapping=1.5))
    assert_same_generation(model, dense, prompts(5, 3))
    assert_same_generation(model, dense, prompts(20, 3))
    assert ONE_CALL in str(report) and len(replays) == 11 and not any(runs)


def test_eager_attention(replays):
    dense, model, _ = pair(built("mistral", attn_implementation="eager"))
    assert_same_generation(model, dense, prompts(9, 12))
    assert len(replays) == 5


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_sampling_beams_and_lookups(family, replays):
    dense, model, _ = pair(built(family))
    assert_same_generation(model, dense, prompts(9, 4), do_sample=True, num_return_sequences=2)
    assert_same_generation(model, dense, prompts(9, 4), num_beams=3)
    assert replays == [(4, 1)] * 5 + [(6, 1)] * 5
    assert_same_generation(model, dense, prompts(12), 12, prompt_lookup_num_tokens=3)


def test_a_streamer_and_a_stopping_criterion(replays):
    dense, model, _ = pair(tiny_models.llama())
    batch, texts = prompts(5), []
    for each in model, dense:
        streamer = hf.TextIteratorStreamer(tiny_models.tokenizer())
        criteria = [lambda tokens, scores: torch.tensor([tokens.shape[1] == 9])]
        with ThreadPoolExecutor() as pool:
            options = {"streamer": streamer, "stopping_criteria": criteria, "min_new_tokens": 20, "max_new_tokens": 20}
            pool.submit(each.generate, **batch, **options).result()
        texts.append("".join(streamer))
    assert texts[0] == texts[1] and len(texts[0].split()) == 9 and len(replays) == 4


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_a_text_that_outgrows_its_memory_and_the_probed_length(family, replays, monkeypatch):
    monkeypatch.setattr(recognition, "_FIRST_HORIZON", 20)
    dense, model, _ = pair(built(family))
    assert_same_generation(model, dense, prompts(3, 5), 200)
    assert len(replays) == 200


@pytest.mark.parametrize(
    ("pattern", "settings"),
    [
        ("2:4", {"layout": "nm"}),
        ("2:4", {"weights": "bfloat16"}),
        ("10%", {"weights": "int8", "group_size": 16}),
        ("10%", {"weights": "int8", "activations": "int8"}),
        ("10%", {"weights": "int8", "exclude": ["*.q_proj", "lm_head"]}),
        ("2:4", {"weights": "int8", "activations": "int8", "layout": "nm"}),
        ("80%", {"weights": "int8", "activations": "int8", "layout": "csr", "rows": 1}),
    ],
)
def test_each_kind_of_layer_gives_what_it_does_by_itself(pattern, settings, replays):
    _, model, _ = pair(built(), pattern, **settings)
    model = sf.quantize(model).model
    layered = layered_copy(model)
    tokens = torch.randint(16, (16, 2))
    errors = []
    for rows in 1, 3, 16:
        caches = [hf.DynamicCache() for _ in range(2)]
        for column in tokens[:rows].split(1, 1):
            found, expected = (m(column, cache=c).logits for m, c in zip((model, layered), caches, strict=True))
            errors += ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).flatten().tolist()
    assert len(replays) == 6
    assert sorted(errors)[len(errors) * 3 // 4] < 1e-5  # a last bit may decide how an input is rounded
    assert max(errors) < (0.05 if "activations" in settings else 1e-5)


@pytest.mark.parametrize(
    ("pattern", "settings"),
    [
        ("10%", {"weights": "int8"}),
        ("10%", {"weights": "int4"}),
        ("2:4", {"layout": "nm"}),
        ("2:4", {"weights": "int8", "activations": "int8", "layout": "nm"}),
        ("80%", {"layout": "csr"}),
    ],
)
def test_sixteen_threads_share_each_matmul_of_one_token(pattern, settings, threads, monkeypatch):
    sizes = {"hidden_size": 1024, "intermediate_size": 1024, "head_dim": 64, "num_hidden_layers": 1}
    _, model, _ = pair(built(**sizes, num_attention_heads=16, num_key_value_heads=16), pattern, **settings)
    token, made, replay = torch.tensor([[3]]), [], program.Replay
    expected = model(token).logits
    monkeypatch.setattr(program, "Replay", lambda stages, count: made.extend(stages) or replay(stages, count))
    threads(16)
    assert_close(model(token).logits, expected)
    tasks = sorted(sum(launch.tasks for launch in stage) for stage in made)
    fewest = 1024 // WINDOW if settings.get("layout") == "csr" else 16
    assert tasks[-3] >= 16 and tasks[-5] >= fewest  # four stages of matmuls, and attention


def layered_copy(model):
    unfuse(copied := copy.deepcopy(model))
    return copied


def assert_near(found, expected):
    """Where inputs are rounded to 16 bits, or a last bit decides whether one passes a threshold."""
    errors = ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).flatten()
    assert found.shape == expected.shape and errors.quantile(0.75) < 3e-4 and errors.max() < 0.1


@pytest.mark.parametrize(
    ("family", "pattern", "weights"),
    [("llama", "10%", "int4"), ("gemma3", "2:4", "int4"), ("gpt2", "10%", "int4"), ("mistral", "10%", "int8")],
)
def test_prompts_run_in_chunks_on_the_layers_own_memory(family, pattern, weights, runs, replays, monkeypatch):
    monkeypatch.setattr(matmuls, "_STRIPS_PAY", (8, 0))
    _, model, report = pair(built(family, max_position_embeddings=256), pattern, weights=weights)
    assert ONE_CALL in str(report)
    layered = layered_copy(model)
    for lengths, chunks in ([163], [128, 32, 3]), ([50, 9, 31], [40, 10]), ([1] * 20, [1]):
        batch = prompts(*lengths)
        is_real = batch["attention_mask"].bool()
        replays.clear()
        found, expected = (each(**batch) for each in (model, layered))
        assert_near(found.logits[is_real], expected.logits[is_real])
        assert replays == [(len(lengths), chunk) for chunk in chunks]
        more = {"input_ids": torch.randint(7, (len(lengths), 21)), "logits_to_keep": 6}
        more["attention_mask"] = torch.nn.functional.pad(batch["attention_mask"], (0, 21), value=1)
        assert_near(model(**more, cache=found.cache).logits, layered(**more, cache=expected.cache).logits)
        assert len(replays) > len(chunks) and not runs


@pytest.mark.parametrize("max_tokens", [None, 1, 20])
@pytest.mark.parametrize(("pattern", "weights"), [("10%", "int4"), ("10%", "int8"), ("2:4", "int8")])
def test_thresholds_on_the_inputs_are_fused(pattern, weights, max_tokens, replays):
    _, model, _ = pair(built(), pattern, weights=weights)
    tokens = torch.randint(16, (1, 40))
    before = model(tokens[:, :1]).logits
    sf.sparsify_activations(model, 0.4, data=[tokens], max_tokens=max_tokens, include=["*_proj", "lm_head"])
    assert not torch.allclose(model(tokens[:, :1]).logits, before, atol=0.01)
    layered = layered_copy(model)
    logits = []
    for each in model, layered:
        cache = hf.DynamicCache()
        logits.append(torch.cat([each(part, cache=cache).logits for part in tokens.split([1, 1, 5, 33], 1)], 1))
    assert_near(*logits)
    assert replays[2:5] == [(1, 1), (1, 1), (1, 5)]


def test_other_strategies_run_on_the_layers(replays):
    model = built()
    sf.sparsify_activations(model, 0.4, "top_k")
    _, model, report = pair(model, weights="int4")
    assert_same_generation(model, layered_copy(model), prompts(5))
    assert "has sparse inputs" in str(report) and ONE_CALL not in str(report) and not replays


def test_a_layout_that_needs_python_runs_on_its_layers(replays):
    dense, model, report = pair(built(), layout="coo")
    assert_same_generation(model, dense, prompts(20))
    assert not replays and ONE_CALL not in str(report)


def test_a_shrunk_model(replays):
    model = stirred(built(num_hidden_layers=4))
    sf.shrink(model, 0.3, tiny_models.batches(model, 2, 5, 30), batches=2)
    sf.compress(model, weights="int8")
    layered = layered_copy(model)
    assert any(type(module).__name__ == "RemovedLinear" for module in model.modules())
    assert_same_generation(model, layered, prompts(20, 9))
    assert replays == [(2, 16), (2, 4)] + [(2, 1)] * 5


def test_the_cache_stays_an_ordinary_one(replays):
    dense, model, _ = pair(built())
    tokens = torch.randint(16, (2, 30))
    expected = dense(tokens).logits
    cache = model(tokens[:, :20]).cache
    assert_close(*([(each.keys, each.values) for each in own.layers] for own in (cache, dense(tokens[:, :20]).cache)))
    for other in copy.deepcopy(cache), pickle.loads(pickle.dumps(cache)), dense(tokens[:, :20]).cache:
        assert_close(model(tokens[:, 20:23], cache=other).logits, expected[:, 20:23])
        assert_close(dense(tokens[:, 23:24], cache=other).logits, expected[:, 23:24])
        assert_close(model(tokens[:, 24:25], cache=other).logits, expected[:, 24:25])

    shown = cache.layers[0].keys
    as_shown = shown.clone()
    cache.crop(-4)
    model(15 - tokens[:, 16:17], cache=cache)
    cache.crop(-1)
    cache.batch_select_indices(torch.tensor([1]))
    assert_close(model(tokens[1:, 16:20], cache=cache, logits_to_keep=2).logits, expected[1:, 18:20])
    assert torch.equal(shown, as_shown) and len(replays) == 8
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        model(tokens[:, :1], cache=cache)


@pytest.mark.parametrize(
    "options",
    [
        {"labels": torch.ones(1, 4, dtype=torch.long)},
        {"output_hidden_states": True},
        {"return_dict": False},
        {"attention_mask": torch.ones(1, 1, 4, 4, dtype=torch.bool)},
        {"logits_to_keep": torch.tensor([1])},
    ],
)
def test_other_calls_run_the_model_itself(options, replays):
    dense, model, _ = pair(built())
    tokens = torch.randint(16, (1, 4))
    found, expected = (each(tokens, **options) for each in (model, dense))
    assert_close(found[0], expected[0])
    assert type(found) is type(expected) and len(found) == len(expected) and not replays


def test_a_hook_that_adds_tokens_and_far_positions_run_the_model_itself(replays):
    dense, model, _ = pair(built())
    tokens = torch.randint(16, (1, 4))
    far = {"position_ids": torch.arange(4)[None] + 10**6}
    assert_close(model(tokens, **far).logits, dense(tokens, **far).logits)
    for each in model, dense:
        each.model.embed_tokens.register_forward_hook(lambda module, args, x: x.repeat(1, 9, 1))
    assert_close(model(tokens).logits, dense(tokens).logits)
    assert not replays


def test_a_text_that_is_too_long_fails_as_ever_and_costs_no_later_one(replays):
    _, model, _ = pair(built("gpt2"))
    with pytest.raises(IndexError):
        model(torch.ones(1, 65, dtype=torch.long))
    model(torch.ones(1, 3, dtype=torch.long))
    assert replays == [(1, 3)]


def test_a_static_cache_runs_on_the_layers(replays):
    dense, model, _ = pair(built())
    assert_same_generation(model, dense, prompts(5), cache_implementation="static")
    assert not replays


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.model.norm.weight.mul_(2),
        lambda model: model.lm_head.weight.neg_(),
        lambda model: model.model.layers[1].input_layernorm.weight.add_(1),
        lambda model: model.model.rotary_emb.inv_freq.mul_(3),
        lambda model: model.model.embed_tokens.register_forward_hook(lambda module, args, x: -x),
        lambda model: model.model.norm.register_forward_hook(lambda module, args, x: -x),
        lambda model: model.register_forward_pre_hook(lambda module, args: 15 - args[0]),
        lambda model: model.model.layers[0].mlp.register_forward_hook(lambda module, args, x: -x),
        lambda model: setattr(model.config, "num_hidden_layers", 1),
        lambda model: setattr(model.model, "norm", torch.nn.Tanh().eval()),
    ],
)
def test_a_change_takes_effect_at_the_next_call(change):
    dense, model, _ = pair(built(), layout="csr", exclude="lm_head")
    tokens = torch.randint(16, (1, 4))
    before = model(tokens).logits
    change(model), change(dense)
    assert_close(model(tokens).logits, dense(tokens).logits)
    assert not torch.allclose(before, model(tokens).logits, atol=1e-3)


def test_a_change_within_or_between_generations_takes_effect():
    dense, model, _ = pair(built())
    batch, found = prompts(4), []
    for each in model, dense:

        def steer(tokens, scores, each=each):
            if tokens.shape[1] == 6:
                each.model.layers[0].mlp.register_forward_hook(lambda module, args, x: -x)
            return scores

        options = batch | {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
        each.generate(**options)
        each.model.norm.weight.mul_(2)
        found.append([each.generate(**options).logits, each.generate(**options, logits_processor=[steer]).logits])
    assert_close(*found)


@pytest.mark.parametrize(
    "build",
    [
        lambda: hf.BloomForCausalLM(hf.BloomConfig(**tiny_models.SIZE, **TOKENS)),
        lambda: hf.Ministral3ForCausalLM(hf.Ministral3Config(**GROUPED)),
        lambda: type("Own", (hf.LlamaForCausalLM,), {"forward": own_forward})(built().config),
    ],
)
def test_a_model_that_is_not_recognised_says_so(build, replays):
    dense, model, report = pair(build())
    assert_same_generation(model, dense, prompts(5, 3))
    assert "the model runs layer by layer: " in str(report) and not replays


def own_forward(self, input_ids=None, attention_mask=None, position_ids=None, cache=None, **kwargs):
    return hf.LlamaForCausalLM.forward(self, input_ids.clamp(max=5), attention_mask, position_ids, cache, **kwargs)


def test_threads_generate_side_by_side():
    dense, model, _ = pair(built())
    batches = [prompts(6) for _ in range(6)]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda batch: model.generate(**batch, max_new_tokens=30), batches))
    assert torch.equal(torch.cat(found), torch.cat([dense.generate(**batch, max_new_tokens=30) for batch in batches]))


def test_copies_and_checkpoints_are_fused_too(tmp_path, replays):
    dense, model, _ = pair(built("qwen3"))
    model.generate(**prompts(3), max_new_tokens=2)
    sf.save(model, tmp_path)
    for other in copy.deepcopy(model), sf.load(tmp_path):
        replays.clear()
        with torch.inference_mode():
            assert_same_generation(other, dense, prompts(4))
        assert_same_generation(other, dense, prompts(4))
        assert len(replays) == 12
    replays.clear()
    assert_same_generation(sf.load(tmp_path, fuse=False), dense, prompts(4))
    assert not replays
