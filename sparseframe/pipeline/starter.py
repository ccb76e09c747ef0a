"""What `sparseframe init` writes: a commented pipeline that suits a model."""

import re
import textwrap
from pathlib import Path

import tomli
import tomli_w

from sparseframe.checkpoint.folder import file_errors
from sparseframe.compression.compress import Compress
from sparseframe.errors import ConfigError
from sparseframe.host.records import build
from sparseframe.model import huggingface
from sparseframe.model.process_group import ProcessGroup
from sparseframe.model.reports import no_progress
from sparseframe.model.steps import read_step
from sparseframe.pipeline.config import FACTORY, Config, ModelTable, resolve
from sparseframe.pipeline.given import Given
from sparseframe.pipeline.preparation import prepare
from sparseframe.pipeline.report.record import relative
from sparseframe.pipeline.sources import load_source

_FASTER_IN_INT8 = '"75% in 1x4 blocks" is much faster, and costs more quality. A plain 0.8 is no faster in int8.'
_FASTER_IN_FLOATS = 'For more speed, try 0.8. With int8 activations, "75% in 1x4 blocks" is much faster than that.'
_TEMPLATE = """\
# Paths are relative to this file. `sparseframe run FILE --dry-run` shows what it would do.
seed = 0

[model]
{model}

[data]
# Inputs like those that the model will see, without labels: text, a table, or a folder of pictures or recordings.
{calibration}
# Other examples, to measure quality on. Without labels, the dense model's answers count as right.
{evaluation}
{text_column}

[[steps]]
kind = "prune"
# Keep 2 of every 4 weights, which costs the least quality.
# {faster}
pattern = "2:4"
# With calibration data, "admm" keeps far more quality than the default, "magnitude".
{method}

# Wins back quality from the dense model. It needs calibration data, and gains from more of that and of minutes.
{recover}

# Makes pruned linear layers smaller and faster. In float32, 2:4 gains little speed on batches.
{compress}
# A quarter of the bytes, which is what decoding waits for:
{weights}
# Integer matmuls, for batches. Calibration data shows which layers they would harm.
{activations}

# Stores embedding tables, which pruning leaves alone, in 8 bits.
# [[steps]]
# kind = "quantize"

# Exit with status 3 if the task's main metric loses more points than this.
# [gate]
# max_loss = 1.0

[output]
{path}
# A report with each layer's error and mask:
{html}
"""


def write_starter(
    name: str, file: Path, calibration: str | None, evaluation: str | None, text_column: str | None
) -> None:
    """Paths are from the working folder. The model is loaded, and the pipeline checked against it and the data."""
    if file.exists():
        raise ConfigError(f"{file} exists; choose another name with --output")
    here = Path.cwd()
    folder = file.absolute().parent

    def written(given: str) -> str:
        """A path stays absolute if it was typed so, or if the file is somewhere else altogether."""
        path = resolve(here, given)
        typed = given.replace("\\", "/")
        if typed.startswith("~/") or Path(typed).is_absolute():
            return typed
        is_elsewhere = file.is_absolute() and not (folder.is_relative_to(here) or path.is_relative_to(folder))
        return path.as_posix() if is_elsewhere else relative(path, folder)

    is_factory = bool(re.fullmatch(FACTORY, name))
    source = load_source(build(ModelTable, {"factory" if is_factory else "name": name}), here)
    if is_factory:
        model = _key("factory", name) + ("" if folder == here else "\n" + _key("factory_path", written(".")))
    else:
        model = _key("name", written(name) if resolve(here, name).is_dir() else name)
    try:
        Compress().check_model(source.model)
        has_linear = True
    except ConfigError:
        has_linear = False

    def data(key: str, given: str | None, example: str) -> str:
        return _key(key, written(given)) if given else _off(_key(key, example))

    stem = re.sub(r"[^\w.-]+", "-", name.partition(":")[0] if is_factory else resolve(here, name).name) or "model"
    stem += "-sparse" * (resolve(folder, f"out/{stem}") == resolve(here, name))
    decodes = huggingface.is_causal_language_model(source.model)
    rounds_inputs = has_linear and not decodes and bool(calibration)
    text = _TEMPLATE.format(
        model=model,
        faster=_FASTER_IN_INT8 if rounds_inputs else _FASTER_IN_FLOATS,
        calibration=data("calibration", calibration, "train.txt"),
        evaluation=data("evaluation", evaluation, "test.csv"),
        text_column=_key("text_column", text_column) if text_column else _off(_key("text_column", "text")),
        method=_off('method = "admm"', unless=bool(calibration)),
        recover=_off('[[steps]]\nkind = "recover"\nminutes = 5', unless=bool(calibration)),
        compress=_off('[[steps]]\nkind = "compress"', unless=has_linear),
        weights=_off('weights = "int8"', unless=has_linear and (decodes or bool(calibration))),
        activations=_off('activations = "int8"', unless=rounds_inputs),
        path=_key("path", f"out/{stem}"),
        html=_off(_key("html", f"out/{stem}.html")),
    )
    config = build(Config, tomli.loads(text))
    steps = [read_step(table, f"steps[{k}]") for k, table in enumerate(config.steps)]
    prepare(steps, config, folder, Given(model=source.model, tokenizer=source.tokenizer), no_progress, ProcessGroup())
    with file_errors(f"cannot write {file}"):
        folder.mkdir(parents=True, exist_ok=True)
        with file.open("x", encoding="utf-8") as opened:
            opened.write(text)


def _key(key: str, value: str) -> str:
    return tomli_w.dumps({key: value}).rstrip()


def _off(lines: str, *, unless: bool = False) -> str:
    return lines if unless else textwrap.indent(lines, "# ")
