"""What compressed layers and quantized weights have in common: their tensors are not those of the dense model."""

import zlib
from collections.abc import Collection, Mapping
from typing import Any, Literal

import attrs
import torch
from torch import Tensor, distributed, nn

from sparseframe.errors import TensorError
from sparseframe.model import adapters, averaging, savers
from sparseframe.torch_private import in_functorch, is_in_onnx_export, is_jit_tracing, without_modes, write_count

_SAMPLE = 4096  # values of each buffer; arithmetic on one changes far more than one in so many
_WATCHED = 128  # values
_address = Tensor.data_ptr
_seals: set[int] = set()  # of every weight that this process has packed or loaded


Dtype = Literal["float16", "bfloat16", "float32", "float64"]


def fingerprint(indices: Collection[Any]) -> list[int]:
    """Changes when one of the tensors is replaced, moved or written to."""
    try:
        return [*map(_address, indices), *map(write_count, indices)]
    except RuntimeError:  # tensors made in inference mode count no writes
        return [*map(_address, indices), *(-1 if index.is_inference() else write_count(index) for index in indices)]


@attrs.frozen(kw_only=True, eq=False)
class StoredWeight:
    """What a checkpoint keeps of one compressed weight.

    :ivar tensors: Dense tensors, by names made of letters, digits and underscores.
    :ivar settings: All else that is needed to read them, as JSON can hold it.
    :ivar shape: That of the dense weight. The host fills it in.
    """

    tensors: Mapping[str, Tensor]
    settings: Mapping[str, Any] = attrs.Factory(dict)
    shape: tuple[int, ...] = ()


class PackedModule(nn.Module):
    """Its integer buffers are indices or codes, which mean nothing once they are averaged.

    So it has a seal: a checksum of them as they were packed. They may be overwritten by another sealed weight's.
    """

    _seal: int | None = None
    _sealed_state: list[int] | None = None
    _watched: tuple[memoryview, ...] = ()
    _as_sealed: tuple[bytes, ...] = ()

    def __init__(self) -> None:
        super().__init__()
        _guard()

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {key: value for key, value in state.items() if key not in ("_sealed_state", "_watched", "_as_sealed")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        _guard()

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._forget_state()  # the memory may move
        return super()._apply(*args, **kwargs)  # type: ignore[no-untyped-call]

    def _forget_state(self) -> None:
        self._sealed_state = None
        self._watched = ()
        self._as_sealed = ()

    def _stored(self) -> tuple[str, StoredWeight]:
        """The name of its layer format, and what a checkpoint keeps of it."""
        raise NotImplementedError

    def _description(self) -> str:
        raise NotImplementedError

    def _view(self) -> Tensor:
        """The dense weight, as a view whose shape, dtype and device cost nothing."""
        raise NotImplementedError

    def _non_zeros(self) -> int:
        """The count of the dense weight's values that are not pruned away."""
        return self._view().numel()

    def _dense_weight(self) -> Tensor:
        raise NotImplementedError

    def _own_dense_weight(self) -> Tensor:
        """Detached, and filling its memory: safetensors refuses a model whose weight is a view of more."""
        return self._dense_weight().detach().clone(memory_format=torch.contiguous_format)

    def _dense_key(self, prefix: str) -> str:
        """The key of the dense weight, in a state where this module's keys start with `prefix`."""
        raise NotImplementedError

    def _set_seal(self) -> None:
        """Call it when the buffers have been packed or loaded."""
        self._seal = self._checksum()
        self._sealed_state = None
        _seals.update([] if self._seal is None else [self._seal])

    def _check_seal(self) -> None:
        """Raise `TensorError` if arithmetic has changed the integer buffers, or if torch is exporting to ONNX."""
        is_traced = torch.compiler.is_exporting() or (not torch.compiler.is_compiling() and is_jit_tracing())
        if is_traced and is_in_onnx_export():
            raise TensorError(
                f"torch.onnx.export cannot follow the kernels of {type(self).__name__}; "
                'use sparseframe.export(model, folder, format="onnx", example=batch)'
            )
        if torch.compiler.is_compiling() or self._seal is None:
            return
        buffers = self._integers()
        if not buffers:
            self._forget_state()
            return
        if fingerprint(buffers) == self._sealed_state:
            if not self._is_written_unseen():
                return
            torch.autograd.graph.increment_version(buffers)
        seal = self._checksum()
        is_broadcast = self.training and distributed.is_available() and distributed.is_initialized()  # as by DDP
        if seal != self._seal and seal not in _seals and not is_broadcast:
            raise self._overwritten()
        self._seal = seal
        self._sealed_state = fingerprint(buffers)
        with without_modes():
            self._watched = tuple(buffer.flatten()[:_WATCHED].numpy().data for buffer in buffers if buffer.is_cpu)
        self._as_sealed = tuple(map(memoryview.tobytes, self._watched))

    def _is_written_unseen(self) -> bool:
        """A quick look for a write through `.data`, which torch does not count. Compare the fingerprint first."""
        return tuple(map(memoryview.tobytes, self._watched)) != self._as_sealed

    def _refuse_averaged(self, state_dict: Mapping[str, Any], prefix: str) -> None:
        """Raise if the incoming integers are our own, but for a trip through float32 that has cut or rounded some."""
        pairs = [
            (own.flatten()[:: own.numel() // _SAMPLE | 1], new.flatten()[:: own.numel() // _SAMPLE | 1])
            for name, own in self._buffers.items()
            if own is not None and not own.is_floating_point() and not own.is_meta
            if (new := state_dict.get(prefix + name)) is not None and not new.is_meta
        ]
        if not pairs or any((own.shape, own.dtype) != (new.shape, new.dtype) for own, new in pairs):
            return
        ours, theirs = (torch.cat([each.cpu().double() for each in side]) for side in zip(*pairs, strict=True))
        lost = ours.abs() - theirs.abs()
        is_slight = lost.any() and ((lost == 1) | (lost.abs() <= ours.abs() * 2**-21)).all()
        if is_slight and torch.stack([ours, theirs]).unique(dim=1).shape[1] == len(ours.unique()):  # like to like
            raise self._overwritten()

    def _overwritten(self) -> TensorError:
        return TensorError(
            f"the indices or codes of this {type(self).__name__} have been changed, as by averaging all of a model's "
            "tensors; average only the float ones"
        )

    def _integers(self) -> list[Tensor] | None:
        """None while they have no values, or a tracer or a transform has swapped them."""
        buffers = [buffer for buffer in self._buffers.values() if buffer is not None and not buffer.is_floating_point()]
        are_real = all(type(buffer) is Tensor and not buffer.is_meta for buffer in buffers)
        is_traced = in_functorch() or is_jit_tracing()
        return buffers if are_real and not is_traced else None

    def _checksum(self) -> int | None:
        buffers = self._integers()
        if buffers is None:
            return None
        checksum = 0
        with without_modes():
            for buffer in buffers:
                sample = buffer.flatten()[:: buffer.numel() // _SAMPLE | 1]
                checksum = zlib.crc32(sample.cpu().numpy().tobytes(), checksum)
        return checksum

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        made = savers.dense_weights.get()
        if made is None:
            return super()._save_to_state_dict(destination, prefix, keep_vars)
        if self not in made:
            self._check_seal()
            made[self] = self._own_dense_weight()
        destination[self._dense_key(prefix)] = made[self]
        bias = self._parameters.get("bias")
        if bias is not None:
            destination[f"{prefix}bias"] = bias.detach()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        self._refuse_averaged(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if any(prefix + name in state_dict for name in self._buffers):
            self._set_seal()


def _guard() -> None:
    savers.guard()
    averaging.guard()
    adapters.guard()
