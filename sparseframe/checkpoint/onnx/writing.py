"""Writes model.onnx, and tries it in ONNX Runtime."""

import functools
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sparseframe.checkpoint.manifest import EXPORT_GRAPH
from sparseframe.checkpoint.onnx import examples, graph
from sparseframe.errors import CheckpointError, describe
from sparseframe.host.extras import require
from sparseframe.model.batch import Batch, evaluating, explained
from sparseframe.model.compressed import densified
from sparseframe.model.padding import Padding
from sparseframe.model.reports import memory_bytes

_TOLERANCE = 0.01
_LARGEST_FILE = 1.8e9  # bytes of weights; protobuf stops at 2 GiB


def require_libraries() -> None:
    for library in "onnx", "onnxscript", "onnxruntime":
        require(library, "an export to ONNX")


def write(model: nn.Module, example: Any, tokenizer: Any, folder: Path, notes: list[str]) -> float:
    """Returns the largest relative error of an output in ONNX Runtime, on the example and on smaller batches."""
    batch = examples.traced_batch(model, example, tokenizer)
    inputs = graph.input_names(model, batch)
    outputs = list(_results(model, batch))
    portable = graph.portable(model, notes)
    program = graph.traced(portable, batch.mapped(as_fed), inputs, [_own_name(name, inputs) for name in outputs])
    program.save(folder / EXPORT_GRAPH, external_data=memory_bytes(portable) > _LARGEST_FILE)
    del program, portable

    opened = session(folder / EXPORT_GRAPH)
    batches = [batch]
    if fixed := [each.name for each in opened.get_inputs() if each.shape and isinstance(each.shape[0], int)]:
        notes.append(f"The model's code fixes the first size of {fixed[0]}, so the graph takes no other.")
    else:
        batches += [other for other in examples.other_shapes(batch) if examples.takes(model, other)]
    error = _error(model, batches, functools.partial(run, opened, inputs))
    if error > _TOLERANCE:
        notes.append(_explanation(error, model, batches))
    return error


def _explanation(error: float, model: nn.Module, batches: list[Batch]) -> str:
    """Where inputs are rounded, a change in the last bit turns some codes, and each of those turns many later ones."""
    dense = densified(model)
    rounding = _error(model, batches, lambda batch: _results(dense, batch).values())
    if error <= 2 * rounding:
        return (
            "The difference is that of int8 inputs, which round another way after any change in the last bit. "
            f"Rounding them at all moves the outputs by {rounding:.2%}. Without activations, the export is exact."
        )
    note = f"ONNX Runtime's outputs differ from the model's by {error:.1%}; measure their quality."
    warnings.warn(note, stacklevel=7)
    return note


def session(path: Path) -> Any:
    runtime = require("onnxruntime", "an export to ONNX")
    runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its threads would slow down torch's
    try:
        return runtime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors have no base of their own
        raise CheckpointError(f"ONNX Runtime cannot open the graph: {describe(error)}") from error


def run(session: Any, inputs: list[str], batch: Batch) -> Iterable[Tensor]:
    fed = {name: as_fed(tensor).numpy() for name, tensor in zip(inputs, batch.tensors, strict=True)}
    try:
        return map(torch.from_numpy, session.run(None, {each.name: fed[each.name] for each in session.get_inputs()}))
    except Exception as error:
        raise CheckpointError(f"ONNX Runtime fails on a batch of {list(batch.shape)}: {describe(error)}") from error


def _error(model: nn.Module, batches: list[Batch], other: Callable[[Batch], Iterable[Tensor]]) -> float:
    """For the worst output: the norm of its change in all batches, over its own. Padding does not count."""
    sums: dict[str, Tensor] = {}
    for batch in batches:
        padding = Padding(model, batch.mapped(Tensor.cpu))
        for (name, ours), theirs in zip(_results(model, batch).items(), other(batch), strict=True):
            if ours.shape != theirs.shape or (ours.isfinite().cpu() & ~theirs.isfinite().cpu()).any():
                raise CheckpointError(f"on a batch of {list(batch.shape)}, ONNX Runtime gives quite another {name}")
            right, found = (padding.dropped_from(each.cpu().double(), each.dim(), "decoder") for each in (ours, theirs))
            both = torch.stack([found - right, right]).where(right.isfinite(), 0)
            sums[name] = sums.get(name, 0) + both.reshape(2, -1).square().sum(1)
    return max(float((change / size.clamp(min=1e-60)).sqrt()) for change, size in sums.values())


def _results(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    with evaluating(model), explained(batch):
        found = graph.results(model, batch.run(model))
    if not found:
        raise CheckpointError("the model returns no tensor")
    return found


def as_fed(tensor: Tensor) -> Tensor:
    return tensor.cpu().float() if tensor.is_floating_point() else tensor.cpu()


def _own_name(output: str, inputs: list[str]) -> str:
    return f"{output}_output" if output in inputs else output
