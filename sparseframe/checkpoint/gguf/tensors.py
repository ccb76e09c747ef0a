"""A model's tensors under llama.cpp's names, in its order of rows and its encodings."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np
import torch
from torch import Tensor

from sparseframe.checkpoint.state import Item, as_tensor, dense_state, ties
from sparseframe.errors import CheckpointError, located, some
from sparseframe.host.extras import require
from sparseframe.layers.encoding import to_nibbles
from sparseframe.layers.low_precision.linear import LowPrecisionLinear
from sparseframe.layers.low_precision.tied import TiedTable
from sparseframe.layers.quantized import QuantizedWeight
from sparseframe.model import input_filters, structure
from sparseframe.model.compressed import all_filters, densified
from sparseframe.model.packed import PackedModule

Array = np.ndarray[Any, Any]
BYTE = np.dtype(np.uint8)

_BLOCK = 32  # weights that share a scale in Q8_0
_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


def library() -> Any:
    return require("gguf", "an export to GGUF")


@attrs.frozen(eq=False)
class Entry:
    """`encode` makes its bytes, with a row of them for each row of the tensor."""

    name: str
    shape: Sequence[int]
    kind: Any
    encode: Callable[[], Array]

    @property
    def byte_shape(self) -> tuple[int, ...]:
        return tuple(library().quant_shape_to_byte_shape(self.shape, self.kind))

    @property
    def bytes(self) -> int:
        return int(np.prod(self.byte_shape))


def entries(model: Any, architecture: str, notes: list[str]) -> list[Entry]:
    gguf = library()
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, model.config.num_hidden_layers)
    state = values = dense_state(model)
    if structure.recorded(model):
        structure.restore(whole := densified(model))
        values = dense_state(whole)
        notes.append("The layers have their old shapes again, with zeros for what was removed.")
    if filtered := [name for name, each in model.named_modules() if all_filters(each) or input_filters.filters(each)]:
        notes.append(f"The file cannot hold the activation sparsity of {some(filtered)}: llama.cpp runs without it.")

    heads = {"attn_q": model.config.num_attention_heads, "attn_k": model.config.num_key_value_heads}
    tied = ties(state)
    found = []
    for key, item in values.items():
        name = names.get_name(key, try_suffixes=(".weight", ".bias"))
        if name is None:
            raise CheckpointError(f"llama.cpp has no place for {key}")
        if key in (*tied, *tied.values()) and name == "output.weight":  # which llama.cpp then takes from the embedding
            continue
        item = _own(item)
        shape = as_tensor(item).shape
        kind = _kind(_own(state.get(key, item)), shape, is_as_rounded=values is state or key in tied)
        turning_heads = heads.get(name.split(".")[-2]) if architecture == "llama" else None
        encode = functools.partial(_encoded, key, item, kind, turning_heads)
        found.append(Entry(name, shape, gguf.GGMLQuantizationType[kind], encode))
        if kind == "F16" and as_tensor(item).dtype != torch.float16:
            notes.append(f"{key} is float16 in the file, since codes go in rows of a multiple of {_BLOCK} weights.")
    return found


def plain(name: str, vector: Tensor) -> Entry:
    return Entry(name, vector.shape, library().GGMLQuantizationType.F32, lambda: _encoded(name, vector, "F32", None))


def file_type(found: Sequence[Entry]) -> int:
    """That of most of the matrices."""
    ((kind, _),) = Counter(entry.kind.name for entry in found if len(entry.shape) == 2).most_common(1)
    return int(library().LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"])


def _own(item: Item) -> Item:
    return item.head if isinstance(item, TiedTable) else item


def _kind(item: Item, shape: Sequence[int], is_as_rounded: bool) -> str:
    """int4 weights that would have to be rounded again get eight bits."""
    precision = getattr(item, "precision", None)
    if isinstance(item, QuantizedWeight) or (precision and precision.is_integer):
        has_four_bits = precision and precision.bits == 4 and precision.group_size >= _BLOCK and is_as_rounded
        return "F16" if shape[-1] % _BLOCK else "Q4_0" if has_four_bits else "Q8_0"
    dtype = precision.dtype if precision else as_tensor(item).dtype
    return next((kind for kind, own in _FLOATS.items() if own == dtype and len(shape) == 2), "F32")


@torch.no_grad()
def _encoded(key: str, item: Item, kind: str, turning_heads: int | None) -> Array:
    with located(key):
        rows = _floats(item).to(_FLOATS[kind]) if kind in _FLOATS else _in_blocks(item, kind)
    if turning_heads:  # transformers turns a head's two halves against each other, and llama.cpp neighbouring rows
        rows = rows.unflatten(0, (turning_heads, 2, -1)).transpose(1, 2).flatten(0, 2)
    return rows.contiguous().view(torch.uint8).numpy()


def _floats(item: Item) -> Tensor:
    if isinstance(item, QuantizedWeight):
        return item.dequantize().cpu()
    return (item._dense_weight() if isinstance(item, PackedModule) else item).detach().cpu()


def _in_blocks(item: Item, kind: str) -> Tensor:
    """Each block is a float16 scale and its codes. A layer's own codes are kept wherever their groups allow."""
    if not isinstance(item, LowPrecisionLinear) or (item.precision.group_size or _BLOCK) < _BLOCK:
        gguf = library()
        return torch.from_numpy(gguf.quantize(_floats(item).float().numpy(), gguf.GGMLQuantizationType.Q8_0))
    weight = item.rounded()
    codes = weight.codes.cpu().to_dense().unflatten(1, (-1, _BLOCK))
    groups = torch.arange(0, item.in_features, _BLOCK, device="cpu") // (item.precision.group_size or item.in_features)
    scales = weight.scales.cpu()[:, groups, None].half().contiguous()
    if not scales.isfinite().all():
        raise CheckpointError(f"its weights are too large for {kind}")
    if kind == "Q4_0":  # a byte holds a code of each half of the block, plus 8
        codes = to_nibbles(codes.unflatten(2, (2, -1)).transpose(2, 3).flatten(2) + 8)
    return torch.cat([scales.view(torch.uint8), codes.view(torch.uint8)], 2).flatten(1)
