"""The model card of a checkpoint: what was measured, and the lines that open it."""

import json
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import attrs

from sparseframe.checkpoint.folder import is_foreign, opened
from sparseframe.checkpoint.manifest import MANIFEST, Manifest
from sparseframe.host.records import build
from sparseframe.host.text import format_bytes, printable

CARD = "README.md"

_FOLDER = 'folder = "."  # this folder, or its name on the Hub'
_NOT_MEASURED = (
    "Its quality and speed have not been measured. A sparseframe pipeline measures them, and lists them here."
)


@attrs.frozen(kw_only=True)
class Facts:
    """`rows` have a measure's name, its text before and after, and a remark. `base` is a name on the Hub."""

    rows: Sequence[Sequence[str]]
    remarks: Sequence[str] = (_NOT_MEASURED,)
    base: str | None = None
    commit: str | None = None

    @classmethod
    def of_size(cls, dense_bytes: int, weight_bytes: int) -> "Facts":
        share = f"{weight_bytes / max(dense_bytes, 1):.0%} of the size"
        return cls(rows=[("bytes on disk", format_bytes(dense_bytes), format_bytes(weight_bytes), share)])


def new_card(folder: Path, facts: Facts) -> dict[str, str]:
    """The card's text by its name, for the checkpoint in `folder`; or nothing if the user has made it their own."""
    if is_foreign(folder, MANIFEST, CARD):
        return {}
    with opened(folder, MANIFEST) as record:
        return {CARD: card_text(build(Manifest, record.content), record.files, facts)}


def card_text(manifest: Manifest, files: Collection[str], facts: Facts) -> str:
    """`files` are the names of the checkpoint's other files."""
    metadata: dict[str, Any] = {"library_name": "sparseframe", "tags": ["sparseframe"], "base_model": facts.base}
    origin = f" from {_escaped(facts.base)}" if facts.base else ""
    origin += f", at commit {_escaped(facts.commit)}" if facts.commit else ""
    lines = [
        "---",
        *(f"{key}: {json.dumps(value)}" for key, value in metadata.items() if value),
        "---",
        "",
        "# A sparseframe checkpoint",
        "",
        f"This model was made with sparseframe{origin}. To open it, install sparseframe and run:",
        "",
        "```python",
        *_opening_lines(manifest, files),
        "```",
        "",
        "| | Before | After | |",
        "|---|--:|--:|---|",
        *(f"| {' | '.join(map(_escaped, row))} |" for row in facts.rows),
        *(line for remark in facts.remarks for line in ("", _escaped(remark))),
    ]
    return "\n".join(lines) + "\n"


def _opening_lines(manifest: Manifest, files: Collection[str]) -> list[str]:
    if manifest.transformers is None:
        call = "model = sf.load(folder, model=build())  # where build() makes a fresh instance of the model"
        return ["import sparseframe as sf", "", _FOLDER, call]
    name = manifest.transformers.architecture
    kind = manifest.embedder.kind if manifest.embedder else None
    if kind is None and "modules.json" in files and "For" not in name:
        kind = "SentenceTransformer"
    if kind is not None:
        return [
            "import sparseframe.hf",
            f"from sentence_transformers import {kind}",
            "",
            _FOLDER,
            f"model = {kind}(folder)",
        ]
    classes = {"model": name}
    if any(file.endswith("processor_config.json") for file in files):
        classes["processor"] = "AutoProcessor"
    elif "tokenizer_config.json" in files:
        classes["tokenizer"] = "AutoTokenizer"
    calls = (f"{variable} = {each}.from_pretrained(folder)" for variable, each in classes.items())
    return [
        "import sparseframe.hf",
        f"from transformers import {', '.join(sorted(classes.values()))}",
        "",
        _FOLDER,
        *calls,
    ]


def _escaped(text: str) -> str:
    """The name of a file or of a metric stays text."""
    return re.sub(r"([\\`*_\[\]<>|&#!~$]|:(?=//)|(?<=www)\.)", r"\\\1", printable(text))
