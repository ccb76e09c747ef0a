import json
from importlib import metadata

import pytest
from click.testing import CliRunner

import sparseframe as sf
from host.test_plugins import HEALTHY
from sparseframe.cli import main
from support import TESTS, install_plugin, mlp, run

PIPELINE = """
model.factory = "cli_factory:{factory}"
output.path = "out"

[[steps]]
kind = "prune"
pattern = "{pattern}"
"""
FACTORY = """
import support

def chatty():
    print("hello")
    return support.mlp()

def failing():
    raise RuntimeError("first line\\nsecond line")
"""


def write(folder, factory="chatty", pattern="2:4"):
    (folder / "cli_factory.py").write_text(FACTORY)
    (folder / "p.toml").write_text(PIPELINE.format(factory=factory, pattern=pattern))
    return str(folder / "p.toml")


def test_run_prints_only_json_on_stdout_and_progress_on_stderr(tmp_path):
    result = run("-m", "sparseframe", "run", write(tmp_path), "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["steps"][0]["sparsity"]) == (0, 0.5)
    assert {"before_ms", "fastest_dense_ms", "after_ms"} < set(report["latency"])
    assert "prune: 3/3" in result.stderr
    assert sf.check_sparsity(sf.load(tmp_path / "out", model=mlp())[0].weight, "2:4")


def test_run_ends_in_a_table(tmp_path):
    result = CliRunner().invoke(main, ["run", write(tmp_path)])
    assert result.exit_code == 0
    assert result.stdout.splitlines()[-1].startswith("fastest dense")


@pytest.mark.parametrize(
    ("arguments", "message"), [({"pattern": "9:4"}, "impossible"), ({"factory": "failing"}, "RuntimeError: first line")]
)
def test_an_error_is_one_line(tmp_path, arguments, message):
    result = CliRunner().invoke(main, ["run", write(tmp_path, **arguments)])
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr


def test_a_missing_file_is_one_line(tmp_path):
    result = CliRunner().invoke(main, ["run", str(tmp_path / "absent.toml")])
    assert result.exit_code == 1
    assert result.stderr.endswith("absent.toml: cannot read the file: No such file or directory\n")


def test_plugins_lists_offers_broken_plugins_and_clashes(tmp_path):
    install_plugin(tmp_path, "acme", "acme", HEALTHY.format(name="1d"))
    install_plugin(tmp_path, "wreck", "wreck", "import no_such_module")
    table = run("-m", "sparseframe", "plugins", path=[tmp_path])
    assert (table.returncode, table.stderr.count("\n")) == (0, 1)
    rows = [line.split()[:3] for line in table.stdout.splitlines()]
    assert ["pruner", "magnitude", "pruners"] in rows
    assert ["broken", "-", "wreck"] in rows
    found = json.loads(run("-m", "sparseframe", "plugins", "--json", path=[tmp_path]).stdout)
    assert found["clashes"] == [{"kind": "mask algorithm", "name": "1d", "providers": ["masks:1d", "acme:1d"]}]
    assert "no_such_module" in found["plugins"][-1]["error"]


@pytest.mark.parametrize("path", sorted((TESTS.parent / "examples").glob("*.toml")), ids=lambda p: p.name)
def test_the_example_pipelines_are_valid(path):
    steps = sf.Pipeline.from_toml(path).steps
    if path.name == "decoding.toml":
        assert steps == [sf.SparsifyActivations(0.4, scope="sensitivity"), sf.Compress()]
    else:
        assert (steps[0].method, sum(isinstance(step, sf.Compress) for step in steps)) == ("admm", 1)


def test_the_version():
    assert sf.__version__ == metadata.version("sparseframe")
    assert CliRunner().invoke(main, ["--version"]).stdout == f"sparseframe {sf.__version__}\n"
