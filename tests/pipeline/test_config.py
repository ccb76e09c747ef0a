import pytest

import sparseframe as sf

GOOD = """\
[model]
name = "./no-such-model"

[[steps]]
kind = "prune"
pattern = "2:4"
include = ["*.mlp.*"]

[[steps]]
kind = "compress"
rows = [1, 512]
"""


def read(tmp_path, text):
    (tmp_path / "p.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return sf.Pipeline.from_toml(tmp_path / "p.toml")


@pytest.mark.parametrize(
    "text", [GOOD, "\ufeff" + GOOD.replace("\n", "\r\n"), GOOD.replace('["*.mlp.*"]', "'*.mlp.*'")]
)
def test_toml_and_python_build_the_same_steps(tmp_path, text):
    assert read(tmp_path, text).steps == [sf.Prune("2:4", include=["*.mlp.*"]), sf.Compress(rows=[1, 512])]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("pattern =", "patern =", r'steps\[0\].patern: unknown key. Did you mean "pattern"'),
        ('pattern = "2:4"', "", r"steps\[0\].pattern: this key is required"),
        ('"2:4"', '"5:4"', r"steps\[0\].pattern: the pattern 5:4 is impossible"),
        ('"2:4"', "90", r"steps\[0\].pattern: .* such as 0.9"),
        ('"2:4"', "2:4", "not valid TOML.*line 6"),
        ('"prune"', '"prun"', r'steps\[0\].kind: there is no step "prun". Did you mean "prune"'),
        ('kind = "compress"', "", r"steps\[1\].kind: this key is required"),
        ("include", 'method = "magnitud"\ninclude', r'steps\[0\].method: no pruner "magnitud". Did you mean'),
        ("include", 'algorithm = "1"\ninclude', r'steps\[0\].algorithm: no mask algorithm "1". Did you mean "1d"'),
        ("include", "method = 3\ninclude", r"steps\[0\].method: expected a string, found 3"),
        ("include", "options.x = 3\ninclude", r"steps\[0\].options: .* takes no options"),
        ("rows = [1, 512]", 'layout = "cs"', r"steps\[1\].layout: no layout"),
        ("[1, 512]", "2.7", r"steps\[1\].rows: expected row counts"),
        ("[model]", "[modle]", 'modle: unknown key. Did you mean "model"'),
        ("name =", 'factory = "a:b"\nname =', "model: give either name"),
        ("name =", 'dtype = "float"\nname =', "model.dtype: .* Did you mean"),
        ("[model]", 'measure.latency = "false"\n[model]', "measure.latency: expected true or false"),
        ("[model]", "data.batch_size = true\n[model]", "data.batch_size: expected a whole number"),
        ("[model]", "data.batch_size = 0\n[model]", "data: 'batch_size' must be >= 1"),
        ("[model]", "output = 3\n[model]", "output: expected a table"),
        ("./no-such-model", r"C:\Users\me", "Windows paths"),
    ],
)
def test_an_error_gives_the_file_and_the_key(tmp_path, old, new, message):
    with pytest.raises(sf.SparseframeError, match=rf"p\.toml: {message}|p\.toml: not valid TOML.*{message}"):
        read(tmp_path, GOOD.replace(old, new, 1))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", r"no \[\[steps\]\]"),
        (GOOD.encode("utf-16"), "not UTF-8"),
        ("#" * 2**21, "limit"),
        ("a=" + "[" * 9999, "TOML"),
    ],
    ids=["empty", "utf-16", "huge", "deep"],
)
def test_files_that_cannot_be_read(tmp_path, content, message):
    with pytest.raises(sf.ConfigError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ('[data]\nevaluation = "absent.tsv"', "data.evaluation: absent.tsv: cannot read"),
        ('[output]\npath = "p.toml/out"', "not a folder"),
        ("", "model.name: there is no folder"),
    ],
)
def test_data_and_output_are_checked_before_the_model_is_loaded(tmp_path, tables, message):
    with pytest.raises(sf.SparseframeError, match=message):
        read(tmp_path, GOOD + tables).run()
