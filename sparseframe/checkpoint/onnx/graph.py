"""Traces a model into an ONNX graph of standard operators."""

import logging
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from sparseframe.errors import CheckpointError, SparseframeError, describe, some
from sparseframe.host.extras import require
from sparseframe.layers.quantized import module_name, quantized_weights
from sparseframe.model import embedders, huggingface, input_filters, layers, parted, structure
from sparseframe.model.batch import Batch, tensors_in
from sparseframe.model.compressed import CompressedLayer, densified

OPSET = 18

_SEQUENCES = "input_ids", "token_type_ids", "attention_mask", "input_values"
_AXES = {"pixel_values": ["channels", "height", "width"], "input_features": ["features", "frames"]}


class Flat(nn.Module):
    """Takes the tensors of a batch in a row, and returns those of the results."""

    def __init__(self, model: nn.Module, batch: Batch) -> None:
        super().__init__()
        self.model = model
        self._batch = batch.mapped(lambda tensor: tensor.to("meta"))

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = iter(tensors)
        return tuple(results(self.model, self._batch.mapped(lambda _: next(given)).call(self.model)).values())


def results(model: nn.Module, output: Any) -> dict[str, Tensor]:
    """By their names in the graph. An embedder hands back its inputs too, and a transformers model its states."""
    if embedders.is_model(model):
        output = {key: output[key] for key in (*embedders.RESULTS, "token_embeddings") if key in output}
        if "sentence_embedding" in output:
            output["sentence_embedding"] = output["sentence_embedding"][:, : getattr(model, "truncate_dim", None)]
    elif huggingface.is_output(output):
        output = {key: value for key, value in output.items() if isinstance(value, Tensor) and "encoder_" not in key}
    if isinstance(output, Mapping) and all(isinstance(value, Tensor) for value in output.values()):
        return {str(key): value for key, value in output.items()}
    return {f"output_{k}" if k else "output": tensor for k, tensor in enumerate(tensors_in(output))}


def input_names(model: nn.Module, batch: Batch) -> list[str]:
    names = {id(value): name for name, value in batch.by_name(model).items()}
    return [names.get(id(tensor), f"input_{k}") for k, tensor in enumerate(batch.tensors)]


def portable(model: nn.Module, notes: list[str]) -> nn.Module:
    """A float32 copy in eval mode, with nothing in it that needs a kernel of ours. It shares what tensors it can."""
    copied = layers.detached_copy(model)[0]
    stand_ins = {weight: weight.for_onnx() for weight in set(quantized_weights(copied).values())}
    for key, weight in quantized_weights(copied).items():
        copied.set_submodule(module_name(key), stand_ins[weight])
    recurrent = [m for m in copied.modules() if isinstance(m, parted.Parted) and isinstance(m, nn.RNNBase)]
    copied = layers.replace(copied, {m: densified(m) for m in recurrent})  # whose loops would be unrolled
    copied = layers.replace(copied, {m: m.for_onnx() for m in copied.modules() if isinstance(m, CompressedLayer)})
    structure.skip_unread_tokens(copied)
    by_size = []
    for name, module in copied.named_modules():
        by_size += [name] * any(map(_goes_by_size, input_filters.filters(module)))
        input_filters.remove(module, only=_goes_by_size)
    if by_size:
        notes.append(f"The graph runs without the activation sparsity of {some(by_size)}, which has a max_tokens.")
    return copied.float().cpu().eval()


def traced(model: nn.Module, batch: Batch, inputs: list[str], outputs: list[str]) -> Any:
    """An `ONNXProgram` in which each size that the model does not fix is dynamic."""
    passes = require("onnx_ir.passes.common", "an export to ONNX")
    tensors = tuple(batch.tensors)
    shapes = tuple(dict.fromkeys(range(tensor.dim()), torch.export.Dim.AUTO) for tensor in tensors)
    try:
        with _quiet(), torch.no_grad():
            program: Any = torch.onnx.export(
                Flat(model, batch).eval(),
                tensors,
                input_names=inputs,
                output_names=outputs,
                dynamic_shapes=(shapes,),
                opset_version=OPSET,
                verbose=False,
            )
    except SparseframeError:
        raise
    except Exception as error:
        raise CheckpointError(f"torch cannot export this model to ONNX: {describe(_first_cause(error))}") from error
    passes.ClearMetadataAndDocStringPass()(program.model)  # which holds the paths of this machine
    if huggingface.is_model(model) or embedders.is_model(model):
        program.rename_axes(dict(_axis_names(program.model.graph.inputs)))
    return program


def _axis_names(inputs: Iterable[Any]) -> Iterator[tuple[str, str]]:
    """In place of the exporter's, such as "s77". Only a Hugging Face model is known to have its batch first."""
    for value in inputs:
        sequence = "decoder_sequence" if value.name.startswith("decoder_") else "sequence"
        axes = [sequence] if value.name.endswith(_SEQUENCES) else _AXES.get(value.name, [])
        for size, name in zip(value.shape, ["batch", *axes], strict=False):
            if str(size).isidentifier():
                yield str(size), name


def _goes_by_size(hook: Any) -> bool:
    return getattr(hook, "max_tokens", None) is not None


def _first_cause(error: BaseException) -> BaseException:
    return error if error.__cause__ is None else _first_cause(error.__cause__)


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporter speaks of its own internals, and of torchvision."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)
