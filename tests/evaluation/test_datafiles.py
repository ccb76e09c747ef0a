import pytest
import tokenizers
import torch
from transformers import PreTrainedTokenizerFast

import sparseframe as sf
import tiny_models
from sparseframe.evaluation import windows
from sparseframe.evaluation.data.texts import read_data

EXPECTED = [('"Good, very" good', "1"), ("dull; bad", "0")]


def read(tmp_path, name, content, label_column="label"):
    (tmp_path / name).write_bytes(content.encode())
    return read_data(tmp_path / name, "sentence", label_column, labelled=True)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", 'sentence\tlabel\n"Good, very" good\t1\ndull; bad\t0\n'),
        (
            "a.TSV",
            '\ufeffMy reviews\r\n\r\n Label \tSENTENCE\t\r\n1\t"""Good, very"" good"\t\r\n\t\t\r\n0\tdull; bad\t',
        ),
        ("a.csv", 'sentence,label\n"""Good, very"" good",1\ndull; bad,0\n'),
        ("a.csv", 'sep=;\nsentence;label\n"""Good, very"" good";1\n;\n"dull; bad";0\n'),
        ("a.tsv", 'sentence;label\n"""Good, very"" good";1\n"dull; bad";0\n'),
        ("a.jsonl", '{"sentence": "\\"Good, very\\" good", "label": 1}\n\n{"Label": "0", "sentence": "dull; bad"}'),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert [(row.text, row.label) for row in read(tmp_path, name, content).rows] == EXPECTED


def test_a_row_above_the_header_is_named(tmp_path):
    assert read(tmp_path, "a.csv", "\nMy reviews\nsentence,label\nx,1").notes == (
        "line 2 is above the header, and was taken for a title.",
    )


def test_lines_that_quotes_join_are_named(tmp_path):
    found = read(tmp_path, "a.csv", '"Great" he said\nsentence,label\n"good,1\nbad,0\nthe 12",1\ngreat,1\n')
    assert [row.place for row in found.rows] == ["line 3", "line 6"]
    assert "at lines 3 to 5" in found.notes[1]


def test_an_open_quote_in_a_tsv_swallows_no_row(tmp_path):
    assert len(read(tmp_path, "a.tsv", 'sentence\tlabel\n"so it begins\t1\nand ends"\t0\n').rows) == 2


@pytest.mark.parametrize("order", [1, -1])
def test_labels_on_only_some_rows_are_refused(tmp_path, order):
    lines = ['{"sentence": "x"}', '{"sentence": "y", "label": 1}'][::order]
    with pytest.raises(sf.ConfigError, match="has no label"):
        read(tmp_path, "a.jsonl", "\n".join(lines), label_column=None)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", "sentense\tlabel\nx\t1", 'no column "sentence".*Did you mean "sentense"'),
        ("a.tsv", "sentence\tlabels\nx\t1", 'has no "label". Did you mean "labels"'),
        ("a.tsv", "sentence\tlabel\n", "no examples"),
        ("a.tsv", "sentence\tlabel\nx\t1\ny\n", 'line 3: its "label" is empty'),
        ("a.tsv", "sentence\tlabel\tlabel\nx\t1\t0", "two columns"),
        ("a.csv", "sentence,label\nx, y,1", "line 2 has 3 fields"),
        ("a.csv", 'sentence,label\n"x,1\ny,0', "line 2 has an unmatched quote"),
        ("a.jsonl", '{"sentence": "x", "label": 1}\n{', "line 2 is not valid JSON"),
        ("a.tsv", 'sentence\tlabel\n"one\ntwo"\t1', "lines 2 to 3 may be one quoted cell"),
        ("a.csv", "", "empty"),
        ("a.txt", "x", "no columns"),
        ("a.xlsx", "x", "must end in"),
        ("a.safetensors", "x", "cannot read"),
    ],
)
def test_errors_name_the_cause(tmp_path, name, content, message):
    with pytest.raises(sf.ConfigError, match=message):
        read(tmp_path, name, content)


def read_bytes(tmp_path, name, content, text_column="text", labelled=True):
    (tmp_path / name).write_bytes(content)
    return read_data(tmp_path / name, text_column, None, labelled=labelled)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", b"text\tlabel\r\ngood film\t1\r\n", [("good film", "1")]),
        ("a.txt", b'Reviews\t\r\nLabel\tText\r\n1\t"good, ""great"""\r\n', [('good, "great"', "1")]),
        ("a.txt", b"id;text;label\n7;good;1\n", [("good", "1")]),
        ("a.txt", b'text\r\n"good, great"\r\nbad\r\n', [("good, great", None), ("bad", None)]),
        ("a.txt", b'{"text": "good", "label": 1}\n', [("good", "1")]),
        ("a.txt", b"The text, the label\n\tindented\n", [("The text, the label", None), ("indented", None)]),
        ("a.txt", b"My reviews\ntext,label\ngood film,1", [("good film", "1")]),
        ("a.txt", b"text|label\ngood film|1", [("good film", "1")]),
        ("a.txt", b"def f(\n\ttext\n):", [("def f(", None), ("text", None), ("):", None)]),
        ("a.txt", b"A:\tgood film\nB:\tnot so", [("A:\tgood film", None), ("B:\tnot so", None)]),
        ("a.txt", b"Text, music, film\nAll are media", [("Text, music, film", None), ("All are media", None)]),
        ("a.csv", b"Text,exported,2026\nid,text,label\n1,good,1\n", [("good", "1")]),
        ("a.csv", b"text,kind,\nhello,image,\ngood,text,x\nbad,image,", [(t, None) for t in ("hello", "good", "bad")]),
        ("a.jsonl", b'{"text": "good", "text_pair": null}', [("good", None)]),
        ("a.csv", b"Text,,\nid,text,label\n1,good,1\n", [("good", "1")]),
        ("a.csv", b"Text\n\nid;text;label\n1;good;1\n", [("good", "1")]),
        ("a.csv", b"Text,2026,\nid,text,label\n1,good,1\n", [("good", "1")]),
        ("a.csv", b"text,label\ntext,0\ngood,1\n", [("text", "0"), ("good", "1")]),
        ("a.csv", b",text\n0,good\n", [("good", None)]),
        ("a.csv", b"text,label\ngood,1\n\xef\xbb\xbftext,label\nbad,0\n", [("good", "1"), ("bad", "0")]),
        (
            "a.csv",
            b'text\r\nA tender, funny film\r\n"slow; dull"\r\n',
            [("A tender, funny film", None), ("slow; dull", None)],
        ),
        (
            "a.csv",
            b'text\n"A tender, funny film"\nslow; dull\n',
            [("A tender, funny film", None), ("slow; dull", None)],
        ),
        ("a.jsonl", b'{"text": "whole \\ud83d\\ude00"}', [("whole \U0001f600", None)]),
    ],
)
def test_tables_in_disguise(tmp_path, name, content, expected):
    assert [(row.text, row.label) for row in read_bytes(tmp_path, name, content).rows] == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"good film\t1\nbad film\t0\n", "columns between tabs"),
        ("a.txt", b"review\tlabel\ngood film\t1\n", 'no column "text"; set text_column'),
        ("a.csv", b"Text,,\nid,sentence,label\n1,good,1\n", "if line 1 is a title, set text_column"),
        ("a.csv", b"text\r\nA tender, funny film\r\n", "put quotes around a text that holds a comma"),
        ("a.txt", "good film\n".encode("utf-16-le"), "UTF-16"),
        ("a.csv", "text\ngood film\n".encode("utf-16-be"), "UTF-16"),
        ("a.jsonl", b'{"text": "cut \\ud83d"}', r"line 1.*ud83d.*half of a surrogate pair"),
        ("a.txt", b"review\tstars\tnote\ngood film\t1\t\nbad film\t0\tmeh", "columns between tabs"),
        ("a.txt", b"sentence,sentiment\ngood film,1\nbad film,0\n", "columns between commas"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(sf.ConfigError, match=message):
        read_bytes(tmp_path, name, content)


def test_columns_that_are_not_read_are_named(tmp_path):
    found = read_bytes(tmp_path, "a.csv", b"id,text,label,\n1,good,1,x\n", labelled=False)
    assert found.notes == ("column 4 has no name, and is not read.", 'these columns are not read: "id", "label".')


def run_file(tmp_path, model, content, name="a.csv", tokenizer=None, **settings):
    (tmp_path / name).write_text(content)
    (tmp_path / "p.toml").write_text('measure.latency = false\nsteps = [{kind = "prune", pattern = 0.5}]')
    overrides = {"data.evaluation": name} | {f"data.{key}": value for key, value in settings.items()}
    return sf.Pipeline.from_toml(tmp_path / "p.toml", overrides).run(
        model, tokenizer=tokenizer or tiny_models.tokenizer()
    )


@pytest.mark.parametrize(("header", "settings"), [("text,text_pair", {}), ("q,a", {"text_column": ["q", "a"]})])
def test_a_pair_of_texts_reaches_the_model(tmp_path, header, settings):
    model, seen = tiny_models.classifier(), []
    model.bert.embeddings.word_embeddings.register_forward_pre_hook(lambda _, args: seen.append(args[0].tolist()))
    run_file(tmp_path, model, f"{header},label\ngood film,dull plot,1\n", **settings)
    assert seen[-1] == [tiny_models.tokenizer()("good film", "dull plot")["input_ids"]]


def test_labels_that_the_model_has_no_use_for_are_named(tmp_path):
    assert "label column is not read" in str(run_file(tmp_path, tiny_models.gpt2(), "text,label\ngood film,1\n"))


def test_the_label_of_an_unlabelled_row_is_no_slip_for_another(tmp_path):
    with pytest.raises(sf.ConfigError, match=r"line 3.*The choices are NEGATIVE, POSITIVE, 0, 1.*without an answer"):
        run_file(tmp_path, tiny_models.classifier(), "text,label\ngood,1\nbad,-1\n")


class Counting:
    """A tokenizer that notes how long each text is."""

    def __init__(self):
        self.inner, self.lengths = tiny_models.tokenizer(), []

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def encode(self, text, **options):
        self.lengths.append(len(text))
        return self.inner.encode(text, **options)

    def __call__(self, texts, **options):
        self.lengths += map(len, texts)
        return self.inner(texts, **options)


@pytest.mark.parametrize("make", [tiny_models.gpt2, tiny_models.classifier])
@pytest.mark.parametrize("limit", [4, None])
def test_only_the_text_that_is_used_is_tokenized(tmp_path, make, limit):
    (tmp_path / "a.txt").write_text(text := "the plot is very dull and the cast is not good\n" * 60_000)
    (tmp_path / "p.toml").write_text(
        'data.calibration = "a.txt"\nsteps = [{kind = "prune", pattern = 0.5, method = "wanda"}]'
    )
    pipeline = sf.Pipeline.from_toml(tmp_path / "p.toml", {"data.calibration_limit": limit} if limit else {})
    pipeline.run(make(), tokenizer=(tokenizer := Counting()), measure=False)
    assert 0 < sum(tokenizer.lengths) < len(text) / (500 if limit else 40)


@pytest.mark.parametrize("splitter", [tokenizers.pre_tokenizers.ByteLevel(), tokenizers.pre_tokenizers.Metaspace()])
def test_tokenizing_in_pieces_gives_the_tokens_of_the_whole_text(monkeypatch, splitter):
    text = "  \n\n".join(tiny_models.texts(200)).replace("the ", "thé,  ")
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = splitter
    core.train_from_iterator([text], tokenizers.trainers.BpeTrainer(vocab_size=80, show_progress=False))
    tokenizer, whole = PreTrainedTokenizerFast(tokenizer_object=core), core.encode(text).ids
    monkeypatch.setattr(windows, "_PIECE", 100)
    assert torch.cat(windows.first_windows(text, tokenizer, len(whole), None)).tolist() == whole
    assert torch.cat(windows.first_windows(text, tokenizer, 16, 5)).tolist() == whole[:80]
