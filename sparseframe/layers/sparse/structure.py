"""The pattern of a torch sparse tensor: checked once, and recognised by its content from then on."""

import collections
import functools
import math
import threading
import weakref

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sparseframe.errors import PluginError, TensorError
from sparseframe.host.registry import Registry, default_registry
from sparseframe.host.specs import LayoutHandler
from sparseframe.layers.sparse.checked import find_layout
from sparseframe.layers.sparse.layout import TorchLayout


class Structure:
    """`indices` are our own copies, with each position once. `shape` leaves out the dense axes of a hybrid tensor."""

    def __init__(self, layout: TorchLayout, name: str, given: dict[str, Tensor], shape: torch.Size, count: int) -> None:
        self.name = name
        self.layout = layout
        self.shape = shape
        self._count = count
        self.indices = self._given = {
            key: index.clone(memory_format=torch.contiguous_format) for key, index in given.items()
        }
        flat_indices = layout.places(self._given, shape)
        if len(flat_indices) != count:
            raise TensorError(f"its indices are for {len(flat_indices)} values, and it has {count}")
        self.count = count
        self._targets = None
        merged = layout.merged(self._given, flat_indices)
        if merged is not None:
            self.indices, self._targets = merged
            self.count = int(self._targets.max()) + 1

    @functools.cached_property
    def flat_indices(self) -> Tensor:
        """Each value's index in the flattened sparse axes."""
        with torch.inference_mode(False):
            return self.layout.places(self.indices, self.shape)

    def fits(self, name: str, given: dict[str, Tensor], shape: torch.Size, count: int) -> bool:
        return (name, shape, count) == (self.name, self.shape, self._count) and all(
            (index.dtype, index.device) == (mine.dtype, mine.device) and torch.equal(index, mine)
            for index, mine in zip(given.values(), self._given.values(), strict=True)
        )

    def merge(self, values: Tensor) -> Tensor:
        """The tensor's values in the order of `indices`, with those at one position added up."""
        if self._targets is None:
            return values
        return values.new_zeros(self.count, *values.shape[1:]).index_add_(0, self._targets, values)

    def tensor(self, values: Tensor) -> Tensor:
        """A sparse tensor of this pattern. It has its own indices, since torch writes to those of a gradient."""
        indices = {key: index.clone() for key, index in self.indices.items()}
        return self.layout.join(indices, values, (*self.shape, *values.shape[1:]))


# A structure lives as long as a tensor that had it, or that tensor's indices, or while it is among the latest few.
_owners = WeakIdKeyDictionary()
_alive: weakref.WeakSet[Structure] = weakref.WeakSet()
_latest: collections.deque[Structure] = collections.deque(maxlen=2)
_lock = threading.Lock()


def read(tensor: Tensor) -> tuple[Structure, Tensor]:
    """A sparse tensor's structure, and its detached values as (count, dense axes...)."""
    if tensor.is_meta:
        raise TensorError("a sparse tensor on the meta device has no indices to read")
    name, layout = handler(tensor.layout)
    given, values = layout.split(tensor.detach())
    rank = tensor.dim() - (values.dim() - 1)
    shape = tensor.shape[:rank]
    if rank < (0 if tensor.is_sparse else 2) or values.shape[1:] != tensor.shape[rank:]:
        raise TensorError(
            f"values with the dense axes {list(values.shape[1:])} do not fit the shape {list(tensor.shape)}"
        )
    if math.prod(shape) >= 2**63:
        raise TensorError(f"the shape {list(shape)} has more entries than a 64-bit index can count")
    found = _owners.get(tensor)
    content = (name, given, shape, len(values))
    if found is None or not found.fits(*content):
        owners = tensor, next(iter(given.values())).untyped_storage()
        with _lock, torch.inference_mode(False):
            known = (each for each in (_owners.get(owners[1]), *_alive) if each is not None and each.fits(*content))
            found = next(known, None) or Structure(layout, *content)
            _alive.add(found)
            _latest.append(found)
            _owners[owners[0]] = _owners[owners[1]] = found
    return found, found.merge(values)


def handler(layout: torch.layout) -> tuple[str, TorchLayout]:
    """The full name of the one handler for a layout of torch's, and the handler."""
    registry = default_registry()
    return _handler(layout, registry, len(registry.plugins))


@functools.lru_cache(8)
def _handler(layout: torch.layout, registry: Registry, plugins: int) -> tuple[str, TorchLayout]:
    wanted = str(layout).removeprefix("torch.")
    offers = registry.offers(LayoutHandler)
    names = [name for name, spec in offers.items() if spec.torch_layout == wanted]
    if len(names) != 1:
        several = f"it has several, {' and '.join(names)}; name a plugin in SPARSEFRAME_DISABLE_PLUGINS"
        raise PluginError(f"{layout} needs one layout handler, and {several if names else 'no plugin offers one'}")
    found = find_layout(names[0])
    if not isinstance(found, TorchLayout):
        raise PluginError(f'the layout "{names[0]}" has a torch_layout, so it must be a sparseframe.TorchLayout')
    return names[0], found
