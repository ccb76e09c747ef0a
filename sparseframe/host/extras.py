"""Imports the optional libraries, and names the command that installs a missing one."""

import importlib
from typing import Any

from sparseframe.errors import MissingLibrary

_EXTRAS = {
    "gguf": ("gguf",),
    "hf": ("transformers", "huggingface_hub", "sentence_transformers", "sacrebleu", "seqeval", "scipy", "sklearn"),
    "onnx": ("onnx", "onnx_ir", "onnxruntime", "onnxscript"),
    "parquet": ("pyarrow",),
    "speech": ("jiwer", "soundfile", "soxr"),
    "timm": ("timm",),
}
_DISTRIBUTIONS = {"sklearn": "scikit-learn"}


def require(module: str, purpose: str) -> Any:
    """The module, which `purpose`, such as "reading Parquet", needs."""
    package = module.partition(".")[0]
    try:
        importlib.import_module(package)
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        name = _DISTRIBUTIONS.get(package, package.replace("_", "-"))
        extra = next(extra for extra, packages in _EXTRAS.items() if package in packages)
        raise MissingLibrary(
            f'{purpose} needs {name}: run `pip install {name}`, or install sparseframe with its "{extra}" extra'
        ) from error
