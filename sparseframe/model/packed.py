"""What compressed layers and quantized weights have in common: their tensors are not those of the dense model."""

import zlib
from collections.abc import Collection
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, distributed, nn

from sparseframe.errors import TensorError
from sparseframe.model import averaging, savers

_SAMPLE = 4096  # values of each buffer; arithmetic on one changes far more than one in so many
_address, _writes = Tensor.data_ptr, attrgetter("_version")
_seals: set[int] = set()  # of every weight that this process has packed or loaded


def fingerprint(indices: Collection[Any]) -> list[int]:
    """Changes when one of the tensors is replaced, moved or written to."""
    try:
        return [*map(_address, indices), *map(_writes, indices)]
    except RuntimeError:  # tensors made in inference mode count no writes
        return [*map(_address, indices), *(-1 if index.is_inference() else index._version for index in indices)]


class PackedModule(nn.Module):
    """Its integer buffers are indices or codes, which mean nothing once they are averaged.

    So it has a seal: a checksum of them as they were packed. They may be overwritten by another sealed weight's.
    """

    _seal: int | None = None
    _sealed_state: list[int] | None = None

    def __init__(self) -> None:
        super().__init__()
        _guard()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_sealed_state": None})  # type: ignore[no-untyped-call]
        _guard()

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
        self._seal, self._sealed_state = self._checksum(), None
        _seals.update([] if self._seal is None else [self._seal])

    def _check_seal(self) -> None:
        """Raise `TensorError` if arithmetic has changed the integer buffers."""
        if torch.compiler.is_compiling() or self._seal is None:
            return
        buffers = self._integers()
        if buffers is None or (state := fingerprint(buffers)) == self._sealed_state:
            return
        seal = self._checksum()
        is_broadcast = self.training and distributed.is_available() and distributed.is_initialized()  # as by DDP
        if seal != self._seal and seal not in _seals and not is_broadcast:
            raise TensorError(
                f"the indices or codes of this {type(self).__name__} have been overwritten, as by averaging a model's "
                "buffers; average only float tensors, and use load_state_dict to give it another weight"
            )
        self._seal, self._sealed_state = seal, state

    def _integers(self) -> list[Tensor] | None:
        """None while they have no values, or a tracer or a transform has swapped them."""
        buffers = [buffer for buffer in self._buffers.values() if buffer is not None and not buffer.is_floating_point()]
        are_real = all(type(buffer) is Tensor and not buffer.is_meta for buffer in buffers)
        return (
            buffers
            if are_real and not torch._C._are_functorch_transforms_active() and not torch._C._is_tracing()
            else None
        )

    def _checksum(self) -> int | None:
        if (buffers := self._integers()) is None:
            return None
        checksum = 0
        with torch.utils._python_dispatch._disable_current_modes():
            for buffer in buffers:
                sample = buffer.flatten()[:: buffer.numel() // _SAMPLE | 1]
                checksum = zlib.crc32(sample.cpu().numpy().tobytes(), checksum)
        return checksum

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if (made := savers.dense_weights.get()) is None:
            return super()._save_to_state_dict(destination, prefix, keep_vars)
        if self not in made:
            self._check_seal()
            made[self] = self._own_dense_weight()
        destination[self._dense_key(prefix)] = made[self]
        if (bias := self._parameters.get("bias")) is not None:
            destination[f"{prefix}bias"] = bias.detach()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if any(prefix + name in state_dict for name in self._buffers):
            self._set_seal()


def _guard() -> None:
    savers.guard()
    averaging.guard()
