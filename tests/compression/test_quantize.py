"""The rewrite of ordinary models, fx graphs and exported programs, against the float model on dequantized tables."""

import copy
import io
import json
import pickle
import sys

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from torch import fx, nn
from torch.nn import functional

import sparseframe as sf
import tiny_models
from sparseframe.model.reports import no_progress
from sparseframe.pruning.masks import inspection
from sparseframe_quantization import operators, rows, torch_private
from support import TESTS, actions, mlp, plugin, run, snapshot

INPUTS = torch.tensor([3, 1, 4, 1, 5, 9, 2, 6]), torch.tensor([0, 3, 3, 7])
FORMS = {
    "module": lambda model: model,
    "fx": fx.symbolic_trace,
    "program": lambda model: torch.export.export(model, INPUTS),
    "decomposed": lambda model: torch.export.export(model, INPUTS).run_decompositions(),
    "unlifted": lambda model: torch.export.export(model, INPUTS).module(),
}
every_form = pytest.mark.parametrize("form", FORMS)
aten = torch.ops.aten


class Model(nn.Module):
    """`lookup(self, indices, offsets)` uses the layers `bag` and `words`, or the bare parameter `table`."""

    def __init__(self, lookup, **settings):
        super().__init__()
        self.bag, self.words = nn.EmbeddingBag(10, 19, **settings), nn.Embedding(10, 19)
        self.table, self.out, self.lookup = nn.Parameter(torch.randn(10, 19)), nn.Linear(19, 3), lookup

    def forward(self, input, offsets):
        return self.out(self.lookup(self, input, offsets))


def by_layer(m, i, o):
    return m.bag(i, o)


def by_both(m, i, o):
    return m.bag(offsets=o, input=i) + functional.embedding_bag(i, m.table, o, sparse=True) + m.words(o)


SPELLINGS = {
    "layer": by_layer,
    "keywords": by_both,
    "positions": lambda m, i, o: functional.embedding_bag(
        i, m.table, o, None, 2, False, "sum", True, i * 0.5, False, 1
    ),
    "layer's weight": lambda m, i, o: functional.embedding_bag(weight=m.bag.weight, input=i, offsets=o, mode="max"),
    "torch": lambda m, i, o: torch.embedding_bag(m.table, i, o, mode=1, sparse=True, include_last_offset=False)[0],
    "aten": lambda m, i, o: aten.embedding_bag.padding_idx(m.table, i, o, False, 1, True, None, False, -1)[0],
    "inner": lambda m, i, o: aten._embedding_bag(m.table, i, o, padding_idx=-1)[0],
    "rows": lambda m, i, o: functional.embedding(i, m.table, sparse=True) + torch.embedding(m.words.weight, i),
}


def runnable(model):
    return model if isinstance(model, nn.Module) else model.module()


def rounded(model, bits=8, names=("bag.weight", "words.weight", "table")):
    """A float copy whose tables hold what the quantized ones stand for."""
    model = copy.deepcopy(model)
    for weight in map(model.get_parameter, names):
        weight.data = rows.unpack(rows.pack(weight.data, bits), weight.shape[1], bits)
    return model


def lookups(model):
    return [node for node in model.graph.nodes if node.target in (operators.embedding_bag, operators.embedding)]


def shapes(model):
    return [tuple(tensor.shape) for tensor in runnable(model).state_dict().values()]


@every_form
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_is_found_in_every_form(form, spelling):
    model = Model(SPELLINGS[spelling], sparse=True, padding_idx=4)
    expected, given = rounded(model, 4)(*INPUTS), FORMS[form](model)
    report = sf.quantize(given, "embedding_bag", bits=4)
    torch.testing.assert_close(runnable(report.model)(*INPUTS), expected)
    assert not actions(report, "skipped") and report.bytes_after < report.bytes_before
    if form != "module":
        assert report.model is not given and not lookups(given) and lookups(report.model)
        assert isinstance(report.model, nn.Module) == isinstance(given, nn.Module)
        torch.testing.assert_close(runnable(given)(*INPUTS), model(*INPUTS))


@every_form
@pytest.mark.parametrize("sparse", [True, False])
@pytest.mark.parametrize("pruned", [0, 0.3])
def test_only_pruned_rows_turn_on_the_flag_that_stands_where_sparse_did(form, sparse, pruned):
    model = Model(lambda m, i, o: m.bag(i, o) + functional.embedding_bag(i, m.table, o, sparse=sparse), sparse=sparse)
    reference = rounded(model)
    for name in "bag.weight", "table":
        smallest = model.get_parameter(name).norm(dim=1).argsort()[: round(10 * pruned)]
        reference.get_parameter(name).data[smallest] = 0
    report = sf.quantize(FORMS[form](model), include=["bag", "table"], options={"prune_rows": pruned})
    assert [(node.args[5], node.args[7] is not None) for node in lookups(report.model)] == [(bool(pruned),) * 2] * 2
    assert [("sparse=True became False" in (n or "")) for n in actions(report, "quantized").values()] == [sparse] * 2
    torch.testing.assert_close(runnable(report.model)(*INPUTS), reference(*INPUTS))


@every_form
def test_a_shared_table_is_packed_once_and_a_second_pass_changes_nothing(form):
    model = Model(lambda m, i, o: m.bag(i, o) + m.words(o) + functional.embedding_bag(i, m.table, o, mode="max"))
    model.words.weight = model.table = model.bag.weight
    expected, report = rounded(model, names=["table"])(*INPUTS), sf.quantize(FORMS[form](model))
    assert len(actions(report, "quantized")) == 1 and (10, 19) not in shapes(report.model)
    assert report.bytes_after == 10 * (19 + 8) + 4 * 60
    again = sf.quantize(report.model, bits=4)
    assert again.model is report.model and set(actions(again, "skipped").values()) == {"already quantized"}
    torch.testing.assert_close(runnable(again.model)(*INPUTS), expected)


@pytest.mark.parametrize("form", ["module", "fx", "program"])
def test_max_norm_is_found_in_layers_and_in_calls(form):
    model = Model(lambda m, i, o: m.bag(i, o) + functional.embedding_bag(i, m.table, o, 0.5, 1.0), max_norm=1.0)
    expected, report = copy.deepcopy(model)(*INPUTS), sf.quantize(FORMS[form](model))
    torch.testing.assert_close(runnable(report.model)(*INPUTS), expected, atol=3e-3, rtol=0)
    assert "max_norm=0.5" in actions(report, "quantized")["table"]


@pytest.mark.parametrize("form", ["module", "fx", "program"])
@pytest.mark.parametrize(
    ("lookup", "reason"),
    [
        (lambda m, i, o: m.bag(i, o) * functional.linear(m.words(o), m.bag.weight).sum(), "tied to another use"),
        (lambda m, i, o: m.words(o) + functional.embedding_bag(i, m.table * 2, o), "is computed"),
        (lambda m, i, o: m.words(o) + (both := torch.embedding_bag(m.table, i, o))[0] + both[2].sum(), "other results"),
        (lambda m, i, o: m.words(o) + m.bag(i, o) + functional.embedding(o, m.bag.weight, max_norm=99.0), "max_norm"),
    ],
)
def test_a_table_that_cannot_be_rewritten_is_skipped_with_its_reason(form, lookup, reason):
    model = Model(lookup)
    expected, report = rounded(model, names=["words.weight"])(*INPUTS), sf.quantize(FORMS[form](model))
    (note,) = actions(report, "skipped").values()
    assert reason in note and "words" in actions(report, "quantized")
    torch.testing.assert_close(runnable(report.model)(*INPUTS), expected)


def test_a_program_keeps_its_dynamic_shapes_and_can_be_saved_and_lowered():
    model, sizes = Model(by_both), [{0: torch.export.Dim.DYNAMIC}] * 2
    program = sf.quantize(torch.export.export(model, INPUTS, dynamic_shapes=sizes)).model
    torch.export.save(program, file := io.BytesIO())
    other = torch.arange(10), torch.tensor([0, 6])
    for each in program, torch.export.load(file), program.run_decompositions():
        torch.testing.assert_close(each.module()(*other), rounded(model)(*other))


def branching(m, i, o):
    return m.bag(i, o) if i.sum() > 0 else m.words(o)


@pytest.mark.parametrize("lookup", [by_layer, branching])
def test_an_ordinary_model_has_its_layers_swapped_in_place_with_their_hooks(lookup):
    model, calls = Model(lookup, sparse=True), []
    expected = rounded(model)(*INPUTS)
    model.bag.register_forward_hook(lambda *_: calls.append(1))
    assert sf.quantize(model).model is model
    torch.testing.assert_close(model(*INPUTS), expected)
    assert isinstance(model.bag, nn.EmbeddingBag) and model.bag.sparse is False and calls == [1]
    for write in lambda: model.bag.weight.data.mul_(2), lambda: setattr(model.bag, "weight", model.table):
        with pytest.raises(sf.TensorError, match="read-only"):
            write()


def test_jagged_bags_work():
    dense, x = nn.EmbeddingBag(10, 19), torch.nested.nested_tensor_from_jagged(INPUTS[0], torch.tensor([0, 3, 8]))
    torch.testing.assert_close(rounded(dense, names=["weight"])(x), sf.quantize(dense).model(x))


@pytest.mark.parametrize("form", ["module", "fx"])
@pytest.mark.parametrize("lookup", [by_layer, by_both])
def test_the_result_survives_copies_saving_export_and_compiling(form, lookup, tmp_path):
    def fresh():
        return FORMS[form](Model(lookup))

    options = {"search": True, "prune_rows": 0.2}
    model = sf.quantize(fresh(), bits=4, options=options).model
    sf.save(copy.deepcopy(model), tmp_path / "saved")
    sf.export(model, tmp_path / "plain")
    (plain := fresh()).load_state_dict(load_file(tmp_path / "plain/model.safetensors"))
    with torch.device("meta"):
        empty = fresh()
    loaded = [
        sf.load(tmp_path / "saved", m) for m in (fresh(), empty, sf.quantize(fresh(), bits=4, options=options).model)
    ]
    assert all(shapes(each) == shapes(model) for each in loaded)
    torch.compiler.reset()
    compiled, exported = torch.compile(model, fullgraph=True, backend="aot_eager"), FORMS["unlifted"](model)
    for each in *loaded, plain, compiled, exported, pickle.loads(pickle.dumps(model)):
        torch.testing.assert_close(each(*INPUTS), model(*INPUTS))
    with pytest.raises(sf.CheckpointError, match="pass a fresh instance"):
        sf.load(tmp_path / "saved", sf.quantize(fresh()).model)
    stored = {tensor.name: tensor for tensor in inspection.inspect(tmp_path / "saved", None, no_progress).tensors}
    assert (stored["bag.weight"].bytes, stored["bag.weight"].density) == (8 * 14 + 40, pytest.approx(0.8, abs=0.02))


@pytest.mark.parametrize(
    "change", [{"bits": 8}, {"shape": [10**12, 19]}, {"shape": [10]}, {"tensors": []}, {"options": {"prune_rows": 0.5}}]
)
def test_a_damaged_record_is_refused(change, tmp_path):
    sf.save(sf.quantize(Model(by_layer), bits=4).model, tmp_path)
    manifest = json.loads((tmp_path / "sparseframe.json").read_text())
    row = manifest["weights"]["bag.weight"]
    (row if change.keys() <= row.keys() else row["settings"]).update(change)
    (tmp_path / "sparseframe.json").write_text(json.dumps(manifest))
    before = snapshot(model := Model(by_layer))
    with pytest.raises(sf.CheckpointError, match=r"bag\.weight"):
        sf.load(tmp_path, model)
    assert snapshot(model) == before


@pytest.mark.parametrize("family", ["classifier", "gpt2", "gemma", "opt", "deep_t5"])
def test_transformers_are_quantized_saved_and_exported(family, tmp_path):
    model = getattr(tiny_models, family)()
    if family == "gemma":  # its table is a subclass that scales, and is tied to the head
        model = model.model
    batch = tiny_models.batches(model)[0]
    sf.prune(model, "2:4")
    sf.compress(model, layout="nm")
    head = getattr(model.get_output_embeddings(), "weight", None)

    def is_table(layer):
        return isinstance(layer, nn.Embedding) and layer.weight is not head

    tables = [f"{name}.weight" for name, layer in model.named_modules() if is_table(layer)]
    expected, report = rounded(model, names=tables), sf.quantize(model)
    skipped, found = actions(report, "skipped"), model(**batch)[0]
    assert len(skipped) == (family in ("gpt2", "opt", "deep_t5")) and all(
        "tied to lm_head" in n for n in skipped.values()
    )
    sf.save(model, tmp_path / "saved")
    sf.export(model, tmp_path / "plain")
    plain = type(model).from_pretrained(tmp_path / "plain")
    for each in sf.load(tmp_path / "saved"), copy.deepcopy(model), plain, expected:
        torch.testing.assert_close(each(**batch)[0], found, atol=1e-4, rtol=1e-4)


def test_a_table_that_three_layers_share_is_stored_once(tmp_path):
    model = hf.T5Model(tiny_models.t5().config).eval()
    assert "shared with encoder.embed_tokens, decoder.embed_tokens" in str(sf.quantize(model, include="shared"))
    sf.save(model, tmp_path)
    loaded = sf.load(tmp_path)
    assert loaded.shared.weight_quantized is loaded.decoder.embed_tokens.weight_quantized
    assert sum(key.endswith(":rows") for key in load_file(tmp_path / "sparseframe.safetensors")) == 1


@pytest.mark.parametrize("form", ["module", "fx", "program"])
def test_rows_can_rank_by_their_use_and_counting_changes_nothing(form):
    model = Model(by_layer, max_norm=1.0)
    given, weight = FORMS[form](model), model.bag.weight.detach().clone()
    data = [(torch.tensor([7, 7, 2, 2, 2, 5, 5, 0]), INPUTS[1])]
    report = sf.quantize(given, data=data, include="bag", options={"prune_rows": 0.7, "rank_rows_by": "use"})
    assert runnable(report.model).state_dict()["bag.weight_quantized.mapping"].tolist() == [
        {2: 0, 5: 1, 7: 2}.get(row, -1) for row in range(10)
    ]
    assert "12.5% of the data's lookups" in str(report)
    assert form == "module" or torch.equal(model.bag.weight, weight)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"bits": 3}, "does not take 3. The choices are 8, 4, 2"),
        ({"bits": "8"}, "does not take '8'"),
        ({"rewrite": "embedding"}, 'Did you mean "embedding_bag"'),
        ({"model": mlp()}, "no weight of the kind"),
        ({"model": 3}, "expected a torch.nn.Module"),
        ({"include": "bags"}, "matches no layer"),
        ({"options": {"search": True}}, "for 4 and 2 bits"),
        ({"options": {"prune_rows": 1}}, "prune_rows"),
        ({"options": {"rank_rows_by": "use"}}, "no effect without"),
        ({"options": {"prune_rows": 0.5, "rank_rows_by": "use"}}, "needs calibration data"),
        (
            {"options": {"prune_rows": 0.5, "rank_rows_by": "use"}, "data": [INPUTS]},
            "words: the data never looks it up",
        ),
    ],
)
def test_bad_arguments_change_nothing(arguments, message):
    before = snapshot(model := Model(by_layer))
    with pytest.raises(sf.SparseframeError, match=message):
        sf.quantize(**{"model": model} | arguments)
    assert snapshot(model) == before


def test_a_pipeline_goes_on_with_the_new_graph(tmp_path):
    model, steps = Model(by_both), [sf.Quantize(bits=4), sf.Prune(0.5)]
    report = sf.Pipeline(steps).run(model, [INPUTS], output=tmp_path)
    assert isinstance(report.model, fx.GraphModule) and sf.calculate_density(report.model.out.weight) < 0.52
    assert (
        report.quality[-1].after > 0 and json.dumps(report.to_dict()) and "table: 760 B to 140 B, error" in str(report)
    )
    assert torch.equal(sf.load(tmp_path, Model(by_both))(*INPUTS), report.model(*INPUTS))


def test_a_pipeline_file(tmp_path):
    tiny_models.classifier().save_pretrained(tmp_path / "model")
    tiny_models.tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "run.toml").write_text("""
        model = {name = "model"}
        steps = [{kind = "quantize", bits = 4, include = "*.word_embeddings", options = {search = true}}]
        measure = {latency = false}
        output = {path = "out"}
    """)
    report = sf.Pipeline.from_toml(tmp_path / "run.toml").run()
    assert sf.load(tmp_path / "out").get_input_embeddings().weight_quantized.bits == 4
    assert report.sparsity_after == pytest.approx(report.sparsity_before, abs=0.005)


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag, self.head = nn.EmbeddingBag(10, 19), nn.Linear(19, 10)
        self.words = nn.Embedding(10, 19)
        self.plain, self.head.weight = [self.bag], self.words.weight

    def forward(self, i, o):
        return self.plain[0](i.to(self.bag.weight.device), o) + self.words(o)


def test_layers_in_a_plain_list_are_quantized_and_a_tied_head_counts_even_if_it_is_not_called(tmp_path):
    expected = rounded(model := Listed(), 4, ["bag.weight"])(*INPUTS)
    assert "tied to head" in actions(sf.quantize(model, bits=4), "skipped")["head"]
    sf.save(model, tmp_path)
    for each in model, sf.load(tmp_path, Listed()):
        torch.testing.assert_close(each(*INPUTS), expected)


class Optional(nn.Module):
    def __init__(self, branches):
        super().__init__()
        self.tables, self.branches = nn.ParameterList([torch.randn(10, 19)]), branches
        self.spare = nn.Linear(2, 2)

    def forward(self, i, o, weights=None):
        mode = "mean" if self.branches and weights is None else "sum"
        y = functional.embedding_bag(i, self.tables[0], o, mode=mode, per_sample_weights=weights)
        return y.to(self.tables[0].dtype) * torch.arange(19)


def test_an_optional_argument_is_traced_only_if_nothing_branches_on_it():
    for branches in False, True:
        expected, report = rounded(model := Optional(branches), names=["tables.0"]), sf.quantize(model)
        for weights in None, torch.rand(8):
            found = report.model(*INPUTS, weights)
            torch.testing.assert_close(found, (model if branches else expected)(*INPUTS, weights), atol=1e-4, rtol=1e-5)
        assert ("another way when weights is None" in str(report)) == branches


def test_a_copy_of_a_traced_model_prints_saves_and_follows_its_dtype(tmp_path):
    model = copy.deepcopy(sf.quantize(Optional(False)).model).double()
    sf.save(model, tmp_path)
    found = sf.load(tmp_path, fresh := Optional(False))(*INPUTS)
    assert torch.equal(found, model(*INPUTS)) and found.dtype == torch.float64 and "Table" in str(model)
    with pytest.raises(AttributeError):
        fresh(*INPUTS)


@pytest.mark.parametrize("form", ["module", "fx"])
def test_hooks_go_on_firing_and_never_see_a_trace(form):
    model, seen = FORMS[form](Model(by_both)), []
    for module in model, model.bag, model.out:
        module.register_forward_hook(lambda _, args, output: seen.append(output.shape))
    sf.quantize(model).model(*INPUTS)
    assert seen == [(4, 19), (4, 3), (4, 3)]


def test_padding_is_no_use_of_a_row():
    data, options = [torch.tensor([[0] * 9 + [3, 3, 5, 6]])], {"prune_rows": 0.9, "rank_rows_by": "use"}
    for layer in nn.EmbeddingBag(10, 19, padding_idx=0), nn.Embedding(10, 19, padding_idx=0):
        assert "50.0% of the data's lookups" in str(sf.quantize(layer, data=data, options=options))
        assert layer.weight_quantized.mapping[3] == 0


def test_hooks_and_state_are_found_without_torchs_private_names(monkeypatch):
    class Renamed(nn.Linear):
        """Only torch's own methods can reach its hooks."""

        def __getattribute__(self, name):
            if name.startswith("_forward_") and sys._getframe(1).f_globals is vars(torch_private):
                raise AttributeError(name)
            return super().__getattribute__(name)

    layer = Renamed(2, 2)
    layer.register_forward_pre_hook(print)
    layer.register_forward_hook(repr)
    assert torch_private.forward_hooks(layer) == [print, repr]
    assert len(layer._forward_pre_hooks) == len(layer._forward_hooks) == 1

    monkeypatch.setattr(torch_private, "_STATE", {"_dropped_by_torch"})
    model = Model(by_both)
    expected = rounded(model)(*INPUTS)
    quantized = sf.quantize(fx.symbolic_trace(model)).model
    torch.testing.assert_close(quantized(*INPUTS), expected)
    traced = sf.quantize(Optional(False)).model
    assert "spare.weight" in traced.state_dict()


def test_lookups_are_found_without_torchs_internal_operator(monkeypatch):
    monkeypatch.delattr(torch, "_embedding_bag")
    assert len(lookups(sf.quantize(Model(by_both)).model)) == 3


class Halves(sf.QuantizedWeight):
    def __init__(self, values):
        super().__init__(values.shape, torch.float32, values.device)
        self.register_buffer("values", values.half())

    def dequantize(self):
        return self.values.to(self.dtype)


class HalfLinear(nn.Module):
    def forward(self, x):
        return functional.linear(x, self.weight_quantized.dequantize(), self.bias)


class ToHalves(sf.Rewrite):
    def find(self, model):
        return {(f"{name}.weight",): None for name, layer in model.named_children() if isinstance(layer, nn.Linear)}

    def quantize(self, model, chosen, run):
        return (Halves(model.get_parameter(key)) for (key,) in chosen)

    def install(self, model, weights):
        for key, weight in weights.items():
            name, layer = key.removesuffix(".weight"), HalfLinear()
            layer.weight_quantized, layer.bias = weight, model.get_submodule(name).bias
            model.set_submodule(name, layer)
        return model

    def restore(self, shape, dtype, tensors):
        return Halves(tensors["values"])


def test_a_third_partys_rewrite_is_saved_and_loaded(registry, tmp_path):
    spec = sf.QuantizationRewrite(name="halves", summary="", target=lambda bits: ToHalves(), bits=[16])
    registry.register(plugin(quantization_rewrites=[spec]), "other")
    expected = (model := mlp())(x := torch.randn(3, 24))
    sf.save(sf.quantize(model, "halves", 16, exclude="4").model, tmp_path)
    loaded = sf.load(tmp_path, mlp())
    torch.testing.assert_close(loaded(x), expected, atol=1e-3, rtol=0)
    assert [type(layer) for layer in loaded[::2]] == [HalfLinear, HalfLinear, nn.Linear]
    del registry.plugins["other"]
    with pytest.raises(sf.PluginError, match='plugin "other" is not installed'):
        sf.load(tmp_path, mlp())


def test_the_example_keeps_its_accuracy(tmp_path):
    result = run(TESTS.parent / "examples/recommend.py", tmp_path)
    assert result.returncode == 0, result.stderr
    accuracies = [float(line.split()[-1].rstrip("%")) for line in result.stdout.splitlines() if "ccuracy" in line]
    assert accuracies[0] > 75 and accuracies[1] > accuracies[0] - 1
