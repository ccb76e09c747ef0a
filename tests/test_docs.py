"""The examples in the manual work."""

import importlib
import inspect
import re
import runpy
import shutil
import tomllib
import types
from pathlib import Path

import pytest

import sparseframe as sf
import tiny_models
from support import mlp

DOCS = Path(__file__).parent.parent / "docs"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "page", sorted(page.name for page in DOCS.glob("*.md") if blocks(page, "python") and page.name != "tutorial.md")
)
def test_each_page_runs_and_asserts_for_itself(page, tmp_path, monkeypatch, registry):
    source = "\n".join(blocks(page, "python"))
    assert "assert " in source
    monkeypatch.chdir(tmp_path)
    (script := tmp_path / "page.py").write_text(source)
    runpy.run_path(str(script))


def test_the_tutorial(registry, tmp_path):
    (source, tests), (project, pipeline) = blocks("tutorial.md", "python"), blocks("tutorial.md", "toml")
    ((name, module_name),) = tomllib.loads(project)["project"]["entry-points"]["sparseframe"].items()
    exec(source, vars(module := types.ModuleType(module_name)))
    registry.register(module, name)
    exec(tests, names := {})
    names["test_it_conforms"]()
    names["test_a_row_of_small_weights_survives"]()
    (tmp_path / "fair.toml").write_text(pipeline)
    assert sf.Pipeline.from_toml(tmp_path / "fair.toml").run(mlp(), measure=False).steps[0].method == "fair"


def test_the_readme(tmp_path, monkeypatch):
    """On a tiny model, and for a moment."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(DOCS.parent / "examples", "examples", ignore=shutil.ignore_patterns("plugin"))
    for part in tiny_models.classifier(), tiny_models.tokenizer():
        part.save_pretrained("tiny")
    source = re.sub(r'"distilbert/\S+"', '"tiny"', blocks("../README.md", "python")[0])
    exec(re.sub(r"minutes=\d+", "steps=2", source), names := {})
    weight = names["model"].bert.encoder.layer[0].output.dense.weight
    assert sf.calculate_density(weight) == pytest.approx(0.5, abs=0.01)


def test_the_reference_has_every_public_name():
    assert set(re.findall(r"::: sparseframe\.(\w+)", (DOCS / "reference.md").read_text())) == {
        *sf.__all__,
        "asp",
        "kernels",
        "testing",
    }


@pytest.mark.parametrize("page", [*DOCS.rglob("*.md"), *DOCS.parent.glob("*.md")], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / (name or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def public_names(name):
    module = importlib.import_module(name)
    public = {name: getattr(module, name) for name in module.__all__}
    for owner, cls in [(owner, cls) for owner, cls in public.items() if inspect.isclass(cls)]:
        methods = {key: getattr(cls, key) for key in vars(cls) if key == "__init__" or key[0] != "_"}
        public |= {f"{owner}.{key}": method for key, method in methods.items() if callable(method)}
    return public


def undocumented(item):
    """What the docstring leaves out. An operation of the kernel toolkit names its arguments in its one sentence."""
    text = inspect.getdoc(item) or ""
    if inspect.isclass(item):
        return [] if text else ["itself"]
    signature = inspect.signature(getattr(item, "_defn", getattr(item, "py_func", item)))
    names = [name for name in signature.parameters if name not in ("self", "cls", "builder")]
    if "builder" in signature.parameters:
        missing = [name for name in names if not re.search(rf"\b{name}\b", " ".join(re.findall("`(.*?)`", text)))]
    else:
        missing = [name for name in names if f":param {name}:" not in text]
    is_result_told = ":returns:" in text or text.startswith(("Return", "Yield"))
    return missing + ["the result"] * (signature.return_annotation is not None and not is_result_told)


@pytest.mark.parametrize("name", ["sparseframe", "sparseframe.asp", "sparseframe.kernels", "sparseframe.testing"])
def test_every_argument_and_result_is_documented(name):
    def is_written_here(item):
        function = inspect.unwrap(getattr(item, "_defn", getattr(item, "py_func", item)))
        return inspect.isclass(item) or (inspect.isroutine(function) and Path(inspect.getfile(function)).is_file())

    found = {key: undocumented(item) for key, item in public_names(name).items() if is_written_here(item)}
    assert {key: missing for key, missing in found.items() if missing} == {}


@pytest.mark.parametrize("page", sorted(page.name for page in DOCS.glob("guides/*.md")))
def test_a_guide_is_well_formed(page, tmp_path):
    """benchmarks/guides.py runs them, on their real models."""
    assert [compile(source, page, "exec") for source in blocks(f"guides/{page}", "python")]
    for source in blocks(f"guides/{page}", "toml"):
        (tmp_path / "p.toml").write_text(source)
        assert sf.Pipeline.from_toml(tmp_path / "p.toml").steps


def test_the_pipeline_page(tmp_path):
    (tmp_path / "p.toml").write_text(blocks("pipelines.md", "toml")[0])
    assert sf.Pipeline.from_toml(tmp_path / "p.toml").steps == [
        sf.Prune("2:4", "admm", include="*.mlp.*"),
        sf.Recover(minutes=10),
        sf.Compress(),
    ]
