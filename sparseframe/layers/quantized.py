"""What a quantization rewrite implements, and where its weights live: in place of NAME, as a module NAME_quantized."""

import abc
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NoReturn

import attrs
import torch
from torch import Tensor, nn

from sparseframe.errors import CheckpointError, ConfigError, PluginError, blamed, suggest
from sparseframe.host.records import build
from sparseframe.host.registry import default_registry
from sparseframe.host.specs import QuantizationRewrite
from sparseframe.model.layers import dtype_name
from sparseframe.model.packed import Dtype, PackedModule, StoredWeight
from sparseframe.model.weight_view import WeightView

_SUFFIX = "_quantized"


@attrs.frozen(kw_only=True)
class Origin:
    """What makes a rewrite again: its "plugin:name", and its arguments."""

    rewrite: str
    bits: int
    options: dict[str, Any]

    @classmethod
    def of(cls, rewrite: str, bits: int, options: Mapping[str, Any] | None) -> "Origin":
        spec = default_registry().get(QuantizationRewrite, rewrite)
        if type(bits) is not int or bits not in spec.bits:
            raise ConfigError(f'bits: "{rewrite}" does not take {bits!r:.40}. {suggest("", map(str, spec.bits))}')
        name = default_registry().full_name(QuantizationRewrite, rewrite)
        return cls(rewrite=name, bits=bits, options=spec.plain_options(options))

    def make(self) -> "Rewrite":
        target = default_registry().get(QuantizationRewrite, self.rewrite).bind(self.options)
        with self.blamed():
            made = target(self.bits)
            if not isinstance(made, Rewrite):
                raise PluginError(f'the target of the rewrite "{self.rewrite}" must return a sparseframe.Rewrite')
        return made

    def blamed(self) -> Any:
        return blamed(f'the rewrite "{self.rewrite}"')


class QuantizedWeight(PackedModule):
    """A float weight of `shape` in fewer bits. Its buffers are what `save` stores.

    The layer that had the parameter NAME holds it as the child `NAME_quantized`. `error`, the norm of the change over
    that of the weight, and `notes` are for the report.
    """

    _float: Tensor
    origin: Origin | None = None

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> None:
        """Describe the float weight. A subclass then registers its buffers.

        :param shape: The float weight's shape.
        :param dtype: Its dtype.
        :param device: Its device.
        """
        super().__init__()
        self.shape = torch.Size(shape)
        self.notes = list[str]()
        self.error: float | None = None
        self.register_buffer("_float", torch.empty(0, dtype=dtype, device=device), persistent=False)

    @property
    def dtype(self) -> torch.dtype:
        """That of the float weight. It follows `.to()`."""
        return self._float.dtype

    def dequantize(self) -> Tensor:
        """Return the float weight."""
        raise NotImplementedError

    def for_onnx(self) -> "QuantizedWeight":
        """Return a weight that does the same in operators that ONNX has. By default that is this one."""
        return self

    def view(self) -> Tensor:
        """Return the float weight for code that expects one. It is read-only, and is built only when it is used."""
        if torch.compiler.is_compiling():
            return self.dequantize()
        return WeightView(tuple(self.shape), self._float, self.dequantize)

    def check_codes(self) -> None:
        """Check the integer buffers. Call it before they are used.

        :raises TensorError: If they were averaged since `quantize` or `load`.
        """
        self._check_seal()

    def _stored(self) -> tuple[str, StoredWeight]:
        if self.origin is None:
            raise CheckpointError("it was not made by quantize, so load could not tell which rewrite it needs")
        settings = attrs.asdict(self.origin) | {"dtype": dtype_name(self.dtype)}
        return "core:quantized", StoredWeight(tensors=self.state_dict(), settings=settings, shape=tuple(self.shape))

    def _description(self) -> str:
        return f"{self.origin.bits} bits" if self.origin else "quantized"

    def _view(self) -> Tensor:
        return self.view()

    def _dense_weight(self) -> Tensor:
        return self.dequantize()

    def _dense_key(self, prefix: str) -> str:
        return prefix.removesuffix(f"{_SUFFIX}.")


@attrs.frozen(kw_only=True)
class QuantizedFormat(Origin):
    """The layer format of all quantized weights, and its settings. Their rewrites build and install them."""

    _referenced: ClassVar = {"rewrite": QuantizationRewrite}

    dtype: Dtype

    @classmethod
    def build(cls, module: nn.Module) -> NoReturn:
        raise ConfigError('the format "quantized" is made by quantize, not by compress')

    @classmethod
    def decode(cls, stored: StoredWeight) -> Tensor:
        return cls.restore(None, stored).dequantize()

    @classmethod
    def restore(cls, module: object, stored: StoredWeight) -> QuantizedWeight:
        settings = build(cls, stored.settings)
        origin = Origin.of(settings.rewrite, settings.bits, settings.options)
        with origin.blamed():
            weight = origin.make().restore(stored.shape, getattr(torch, settings.dtype), stored.tensors)
            weight.origin = origin
            weight._set_seal()
        return weight


class Rewrite(abc.ABC):
    """Replaces some of a model's weights by `QuantizedWeight`. The model may be a `torch.export` program.

    A weight goes by its keys in the float model's state dict, of which a shared one has several.
    """

    needs_data: bool = False

    @abc.abstractmethod
    def find(self, model: Any) -> Mapping[tuple[str, ...], str | None]:
        """Find the weights of the kind that this rewrite takes.

        :param model: The model or program.
        :returns: For the keys of each weight, None, or the reason why it cannot be quantized.
        """

    @abc.abstractmethod
    def quantize(
        self, model: Any, chosen: Sequence[tuple[str, ...]], run: Callable[[], None]
    ) -> Iterator[QuantizedWeight]:
        """Quantize weights, and leave the model as it is.

        :param model: The model or program.
        :param chosen: The keys of the weights to quantize.
        :param run: With `needs_data`, a function that runs the model on the data.
        :returns: An iterator over the new weights, in the order of `chosen`.
        """

    @abc.abstractmethod
    def install(self, model: Any, weights: Mapping[str, QuantizedWeight]) -> Any:
        """Put quantized weights into a model, all or none. `load` calls it on a fresh model.

        :param model: The model or program.
        :param weights: The new weights, by each of their keys.
        :returns: The model, or a new one.
        """

    @abc.abstractmethod
    def restore(self, shape: Sequence[int], dtype: torch.dtype, tensors: Mapping[str, Tensor]) -> QuantizedWeight:
        """Make a weight from its saved buffers.

        :param shape: The float weight's shape.
        :param dtype: Its dtype.
        :param tensors: The buffers by name, as a file holds them.
        :returns: The weight.
        :raises TensorError: If they are not sound.
        """


def quantized_weights(model: nn.Module) -> dict[str, QuantizedWeight]:
    """By each of their keys in the float model's state dict."""
    modules = model.named_modules(remove_duplicate=False)
    return {n.removesuffix(_SUFFIX): m for n, m in modules if isinstance(m, QuantizedWeight) and n.endswith(_SUFFIX)}


def module_name(key: str) -> str:
    return key + _SUFFIX
