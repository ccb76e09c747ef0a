import pytest

import sparseframe as sf
from sparseframe.pipeline.datafiles import read_data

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
    assert [row.line for row in found.rows] == [3, 6]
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
