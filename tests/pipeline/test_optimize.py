"""The search, on a clock that counts weights, so that nothing here depends on the machine's speed."""

import copy
import json
import re
import sys
import time

import pytest
import torch
import transformers as hf
from click.testing import CliRunner
from safetensors.torch import load_file, save_file

import sparseframe as sf
import tiny_models
from convolutional_models import unit, with_statistics
from searching import CLOCKS, network
from simulated_device import simulated
from sparseframe.cli import main
from sparseframe.model import heap
from sparseframe.model.batch import Batch
from sparseframe.model.reports import memory_bytes
from sparseframe.pipeline.search import memory
from support import snapshot


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for target, value in CLOCKS.items():
        monkeypatch.setattr(target, value)
    x = torch.randn(1400, 6) @ torch.randn(6, 32)
    save_file({"x": x[:800].clone()}, "x.safetensors")
    save_file({"x": x[800:].clone(), "labels": network()(x[800:]).argmax(1)}, "y.safetensors")


def optimize(model="searching:network", **arguments):
    return sf.optimize(model, "x.safetensors", **{"evaluation": "y.safetensors", "max_loss": 6} | arguments)


def accuracy(model):
    data = load_file("y.safetensors")
    return float((model(data["x"]).argmax(1) == data["labels"]).double().mean())


def test_the_fastest_within_the_loss_is_saved_with_the_pipeline_that_makes_it(tmp_path):
    report = optimize(output="out")
    assert {each.kind for each in report.candidates} == {"compress", "shrink", "prune", "recover"}
    assert report.best.speed == max(each.speed for each in report.candidates if each.number in report.passing)
    assert not any("failed" in note for note in report.notes)
    assert report.best.speed > 1.5 * report.candidates[0].speed
    assert 0.94 <= accuracy(sf.load("out", network())) == report.best.score == accuracy(report.model)
    assert not (tmp_path / "out.progress").exists()
    page = report.html.read_text()
    assert page.count("<circle") == len(report.candidates) and "dense int8" in page
    sf.Pipeline.from_toml("out/sparseframe-run-pipeline.toml").run(output="again")
    first, second = (load_file(f"{name}/sparseframe.safetensors") for name in ("out", "again"))
    assert first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def test_a_model_that_is_too_large_to_distil_is_rebuilt_block_by_block(monkeypatch):
    monkeypatch.setattr("sparseframe.pipeline.search.workshop._MORE_ROOM", -(2**30))
    report = optimize()
    assert {each.step["reconstruction"] for each in report.candidates if each.kind == "recover"} == {1}
    assert not any("failed" in note for note in report.notes)


def test_the_steps_run_on_a_device():
    with simulated() as seen:
        report = optimize(device="mps")
        assert all(tensor.is_cpu for tensor in report.model.state_dict().values())
    assert seen.work[True] and report.best.step and not any("failed" in note for note in report.notes)


def test_large_inputs_keep_their_values_on_the_disk():
    pictures = torch.randn(40, 3, 201, 203)
    batches = [Batch((own.transpose(2, 3),), {"mask": torch.ones(4)}, torch.arange(4)) for own in pictures.split(4)]
    moved = memory.on_disk(batches)
    heap.release_memory()
    assert torch.equal(torch.cat([batch.args[0] for batch in moved]), pictures.transpose(2, 3))
    assert moved[0].args[0].data_ptr() != pictures.data_ptr() or sys.platform == "win32"
    assert moved[0].labels is batches[0].labels and memory.on_disk(few := batches[:1]) is few


def test_a_speedup_is_met_with_the_least_harm_and_the_model_is_left_alone():
    before = snapshot(model := network().train())
    report = optimize(model, max_loss=None, speedup=5)
    fast = [each for each in report.candidates if each.speed >= 5.1]
    assert len(fast) > 1 and report.best == min(fast, key=lambda each: each.distance) and report.best.speed < 7
    assert snapshot(model) == before and model.training


def test_nothing_is_saved_that_misses_the_target(tmp_path):
    with pytest.raises(sf.QualityError, match="No model has at least 1000 times") as caught:
        optimize(max_loss=None, speedup=1000, output="out", html="<b>.html")
    assert caught.value.report.model is None and not (tmp_path / "out").exists()
    assert "No model has" in (tmp_path / "<b>.html").read_text()


def test_no_step_sees_the_evaluation_data_or_what_is_held_out():
    fitted, judged = set(), set()
    stage = [None]

    class Watched(torch.nn.Sequential):
        def forward(self, x):
            seen = {"evaluate": judged, "weigh": fitted, "refit": fitted, "prune": fitted, "distil": fitted}
            seen.get(stage[0], set()).update(x[:, 0].tolist())
            return super().forward(x)

    def progress(name, done, total):
        stage[0] = name if done < total else None

    report = optimize(Watched(*network()), evaluation=None, progress=progress)
    assert report.metric == "agreement" and len(judged) == 160 and len(fitted) == 640 and not fitted & judged


def test_ctrl_c_gives_the_best_so_far_and_the_same_call_goes_on(tmp_path):
    stages = []

    stopped = optimize(output="out", progress=stop_at_the_first_prune)
    assert stopped.stopped and stopped.best.kind == "shrink" and accuracy(sf.load("out", network())) >= 0.94
    resumed = optimize(output="out", progress=lambda stage, *_: stages.append(stage))
    assert resumed.candidates[: len(stopped.candidates)] == stopped.candidates
    assert any("earlier run" in note for note in resumed.notes)
    assert len(resumed.candidates) > len(stopped.candidates) and stages.index("prune") < stages.index("refit")


def test_a_step_that_would_overrun_the_budget_is_dropped(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    def slow(stage, done, total):
        now[0] += 20 * (stage == "weigh") + 0.01

    monkeypatch.setattr("sparseframe.pipeline.search.search.FIRST_PACES", {})
    monkeypatch.setattr("sparseframe.pipeline.search.workshop.Workshop._seconds", lambda *_: 1)
    monkeypatch.setattr("sparseframe.pipeline.search.search._batches", lambda *_: 50)
    report = optimize(minutes=5, progress=slow)
    assert report.best.kind == "compress" and 280 < report.seconds < 330


def test_your_own_function_and_texts(monkeypatch):
    monkeypatch.setattr("sparseframe.pipeline.search.script._SHARES", (0.45,))
    dense = tiny_models.classifier()
    inputs = tiny_models.tokenizer()(tiny_models.texts(50), padding=True, return_tensors="pt")
    expected = copy.deepcopy(dense)(**inputs).logits.argmax(1)

    def agreement(model):
        return model(**inputs).logits.argmax(1) == expected

    given = {"evaluation": agreement, "tokenizer": tiny_models.tokenizer(), "shape": (2, 16)}
    report = sf.optimize(dense, tiny_models.texts(40), max_loss=30, minutes=3, **given)
    assert (report.metric, report.shape) == ("score", (2, 16)) and agreement(report.model).float().mean() >= 0.7


def test_a_model_that_bears_no_cut_still_skips_the_tokens_that_it_never_reads(monkeypatch):
    def is_whole(model):
        return float(model.bert.encoder.layer[-1].output.dense.in_features == 48 and len(model(**inputs).logits) == 2)

    monkeypatch.setattr("sparseframe.pipeline.search.script._SHARES", ())
    inputs = tiny_models.tokenizer()(tiny_models.texts(2), padding=True, return_tensors="pt")
    given = {"evaluation": is_whole, "tokenizer": tiny_models.tokenizer(), "shape": (2, 16)}
    report = sf.optimize(tiny_models.classifier(), tiny_models.texts(40), max_loss=1, minutes=3, **given)
    (found,) = (each for each in report.candidates if each.about == "int8, without the unread tokens")
    assert set(found.step["keep"].values()) == {1} and found.number in report.passing
    assert found.distance == pytest.approx(report.candidates[0].distance, rel=0.05)


def test_the_command():
    arguments = ["optimize", "searching:network", "--calibration", "x.safetensors", "--output", "out", "--minutes", "3"]
    result = CliRunner().invoke(main, [*arguments, "--speedup", "1.1", "--batch-size", "3", "--json"])
    assert result.exit_code == 0, result.output
    found = json.loads(result.stdout)
    assert found["shape"] == [3, 32] and found["best"]["about"] == "int8" and found["result"]["saved"]
    result = CliRunner().invoke(main, [*arguments, "--speedup", "2", "--max-loss", "1"])
    assert (result.exit_code, result.stderr) == (1, "Error: give either max_loss or speedup\n")


def test_onnx_runtime_is_a_baseline(monkeypatch):
    monkeypatch.setattr("sparseframe.pipeline.search.search._LEAST_FOR_ONNX", 0)
    report = optimize(max_loss=None, speedup=1.1)
    assert "ONNX Runtime int8" in report.baselines and re.search(r"times ONNX Runtime int8", str(report))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_loss": None}, "either"),
        ({"max_loss": -1}, "max_loss"),
        ({"minutes": 0}, "minutes"),
        ({"shape": 4}, "shape"),
        ({"evaluation": "./x.safetensors"}, "everything is fitted to"),
        ({"colum": "a"}, "unknown key"),
    ],
)
def test_wrong_arguments(arguments, message):
    with pytest.raises(sf.ConfigError, match=message):
        optimize(**arguments)


def test_a_pruned_model_is_refused():
    sf.prune(model := network(), "2:4")
    with pytest.raises(sf.ConfigError, match="starts from a dense model"):
        optimize(model)


def test_a_convolutional_model_loses_channels_and_weights(monkeypatch):
    monkeypatch.setattr("sparseframe.pipeline.search.script._SHARES", (0.45,))
    monkeypatch.setattr("sparseframe.pipeline.search.search._LEAST_FOR_ONNX", 0)
    ending = torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(16, 3)
    model = with_statistics(torch.nn.Sequential(unit(4, 16), unit(16, 16), *ending))
    report = sf.optimize(model, (torch.randn(160, 4, 1, 1) + torch.randn(160, 4, 6, 6)).split(16), speedup=8, minutes=3)
    assert {"shrink", "prune"} <= {each.kind for each in report.candidates} and report.best.speed >= 8
    assert "ONNX Runtime int8" in report.baselines and not any("failed" in note for note in report.notes)


def test_a_model_without_layers_to_speed_up_is_refused():
    with pytest.raises(sf.ConfigError, match="the model has none"):
        sf.optimize(torch.nn.BatchNorm1d(2), torch.randn(40, 2, 4).split(4), max_loss=1)


def stop_at_the_first_prune(stage, done, total):
    if stage == "prune":
        raise KeyboardInterrupt


def test_progress_is_not_used_for_another_evaluation():
    data = load_file("y.safetensors")
    given = {"output": "out", "progress": stop_at_the_first_prune}
    first = optimize(evaluation=lambda model: 1.0, **given)
    second = optimize(evaluation=lambda model: model(data["x"]).argmax(1) == data["labels"], max_loss=2, **given)
    assert any("no margin" in note for note in first.notes) and not any("earlier run" in n for n in second.notes)
    assert accuracy(sf.load("out", network())) >= 0.98


def test_more_minutes_take_up_what_there_was_no_time_for(monkeypatch):
    monkeypatch.setattr("sparseframe.pipeline.search.workshop.Workshop._seconds", lambda *_: 400)
    with pytest.raises(sf.QualityError, match="of 1 candidate"):
        optimize(max_loss=None, speedup=3, minutes=5, output="out")
    assert optimize(max_loss=None, speedup=3, minutes=500, output="out").best.speed >= 3


def test_a_full_disk_does_not_cost_the_best_so_far(monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("sparseframe.pipeline.search.journal.Journal.keep", full)
    report = optimize()
    assert report.best.about == "int8" and any("No space left" in note for note in report.notes)


def precision_to_go_on_with(monkeypatch, times, model):
    """`times` are those of the precisions that are tried, where the dense model takes 1."""
    chosen = []
    search = "sparseframe.pipeline.search"
    monkeypatch.setattr(f"{search}.judge.Judge.seconds", lambda *_: {"dense": 1, "ours": times.pop(0)})
    monkeypatch.setattr(f"{search}.search.Search._goes_on", lambda self: chosen.append(self._root.about))
    optimize(model, evaluation=None)
    assert not times
    return chosen[0]


def test_other_precisions_are_tried_if_int8_is_slower(monkeypatch):
    assert precision_to_go_on_with(monkeypatch, [2, 1.5, 0.9], network()) == "float"


def test_int8_that_loses_too_much_is_tried_again_with_compensation(monkeypatch):
    monkeypatch.setattr("sparseframe.pipeline.search.search.Search._is_usable", lambda _, root: root.about != "int8")
    assert precision_to_go_on_with(monkeypatch, [0.5, 0.6], network()) == "compensated int8"


@pytest.mark.parametrize(("gain", "expected"), [(0, "int8 with outliers"), (1, "int8")])
def test_outliers_are_rounded_too_if_the_output_does_not_depend_on_them(monkeypatch, gain, expected):
    spiky = network().requires_grad_(False)
    spiky[0].bias[0] = 3000
    spiky[2].weight[:, 0] = 0
    assert precision_to_go_on_with(monkeypatch, [0.6, 0.5], Beside(network(), spiky, gain)) == expected


class Beside(torch.nn.Module):
    def __init__(self, main, other, gain):
        super().__init__()
        self.main, self.other, self.gain = main, other, gain

    def forward(self, x):
        return self.main(x) + self.gain * self.other(x)


def seconds_by_bytes(judge, calls):
    return {name: 1e-6 * memory_bytes(call.args[0]) for name, call in calls.items() if call() is not None}


def test_a_language_model_gets_the_fewest_bits_that_its_perplexity_allows(tmp_path, monkeypatch):
    monkeypatch.setattr("sparseframe.pipeline.search.judge.Judge.seconds", seconds_by_bytes)
    monkeypatch.setattr("sparseframe.pipeline.search.search.rounds", lambda *_: ())
    monkeypatch.setattr("sparseframe.pipeline.search.search.Search._goes_on", lambda _: False)
    config = hf.LlamaConfig(**tiny_models.SIZE | {"num_hidden_layers": 1}, intermediate_size=64, initializer_range=0.3)
    model = hf.LlamaForCausalLM(config).eval()
    texts = model.generate(torch.randint(16, (128, 1)), do_sample=True, max_new_tokens=31, eos_token_id=None)
    data, held_out = ([{"input_ids": t, "labels": t} for t in half.split(16)] for half in texts.chunk(2))

    model.generation_config.update(stop_strings=["the"], do_sample=True, num_return_sequences=2)

    def search(**goal):
        return sf.optimize(model, data, evaluation=held_out, minutes=5, **goal)

    loose = search(max_loss=1000, output=tmp_path)
    assert [each.about for each in loose.candidates] == ["int8 weights", "int4 weights", "int4 in groups of 128"]
    assert loose.metric == "perplexity" and loose.shape == (1, 16) and "generating 16 tokens" in str(loose)
    assert "new_tokens = 16" in (tmp_path / "sparseframe-run-pipeline.toml").read_text()
    int8, int4, _ = loose.candidates
    mixed = search(max_loss=0.8 * int4.loss)
    assert "int4 and else int8" in mixed.best.about and int8.speed < mixed.best.speed < int4.speed
    assert mixed.result.quality[0].loss <= 0.8 * int4.loss
    assert search(speedup=1.5, shape=(None,)).best.about == "int8 weights"
