"""A program that was written against a release keeps working: later ones may only add."""

import json
from pathlib import Path

import pytest

import released_interface
import sparseframe as sf

RELEASED = json.loads(Path(__file__).with_name("released_interface.json").read_text())


def accepts_the_same_calls(released, now):
    if released is None:
        return True
    positional = [name for name, kind, _ in released if kind.startswith("POSITIONAL")]
    known = {name: (kind, default) for name, kind, default in now}
    added = [name for name in known.keys() - {name for name, _, _ in released} if not known[name][0].startswith("VAR")]
    return (
        [name for name, kind, _ in now if kind.startswith("POSITIONAL")][: len(positional)] == positional
        and all(
            name in known
            and known[name][0] in (kind, "POSITIONAL_OR_KEYWORD")
            and default in ("required", known[name][1])
            for name, kind, default in released
        )
        and all(known[name][1] != "required" for name in added)
    )


@pytest.mark.parametrize(
    ("function", "is_accepted"),
    [
        (lambda a, b=1, *, c=2, d=3: None, True),
        (lambda a=0, b=1, c=2: None, True),
        (lambda a, b=2, *, c=2: None, False),
        (lambda a, d=3, b=1, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
        (lambda a, b=1: None, False),
    ],
)
def test_the_comparison_of_signatures(function, is_accepted):
    released = released_interface.parameters(lambda a, b=1, *, c=2: None)
    assert accepts_the_same_calls(released, released_interface.parameters(function)) == is_accepted


@pytest.mark.parametrize("part", ["names", "specs"])
def test_names_and_their_parameters(part):
    now = getattr(released_interface, part)()
    assert not RELEASED[part].keys() - now.keys()
    assert not [name for name, own in RELEASED[part].items() if not accepts_the_same_calls(own, now[name])]


def test_flags():
    now = released_interface.flags()
    assert {flag: now.get(flag) for flag in RELEASED["flags"]} == RELEASED["flags"]
    commands = {flag.split()[0] for flag in RELEASED["flags"]}
    assert not [flag for flag in now.keys() - RELEASED["flags"] if now[flag][0] and flag.split()[0] in commands]


@pytest.mark.parametrize("part", ["operators", "json_keys"])
def test_operators_and_printed_keys(part):
    assert not set(RELEASED[part]) - set(getattr(released_interface, part)())


def test_toml_keys(tmp_path):
    def error(key):
        kind, _, own = key.partition(":")
        (tmp_path / "p.toml").write_text(f'steps = [{{kind = "{kind if own else "compress"}"}}]')
        try:
            sf.Pipeline.from_toml(tmp_path / "p.toml", {f"steps[0].{own}" if own else key: [[]]})
        except sf.SparseframeError as found:
            return str(found)
        return ""

    assert all("unknown key" in error(key) for key in ("data.unheard_of", "prune:unheard_of"))
    assert not [key for key in RELEASED["toml_keys"] if "unknown key" in error(key) or "no step" in error(key)]
