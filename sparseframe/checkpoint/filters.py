"""How the filters on layers' inputs are stored."""

from collections.abc import Callable

from torch import Tensor, nn

from sparseframe.checkpoint.manifest import Filter
from sparseframe.errors import CheckpointError, PluginError
from sparseframe.host.patterns import NM, parse_pattern
from sparseframe.layers.sparse_inputs.filters import MaskFilter, Strategy, StrategyFilter
from sparseframe.model.compressed import all_filters
from sparseframe.model.input_filters import InputFilter


def encode(model: nn.Module) -> tuple[dict[str, tuple[Filter, ...]], dict[str, Tensor]]:
    """The records of each layer that has filters, and their tensors."""
    records = {}
    tensors = dict[str, Tensor]()
    for name, module in model.named_modules():
        if found := [_encoded(each) for each in all_filters(module)]:
            records[name] = tuple(record for record, _ in found)
            for k, (record, own) in enumerate(found):
                tensors |= dict(zip(record.keys(name, k), own, strict=True))
    return records, tensors


def decode(
    name: str, records: tuple[Filter, ...], read: Callable[[str], Tensor], channels: int | None
) -> list[InputFilter]:
    """One layer's filters. `channels` is the count that its input has, if it is a layer that strategies serve."""
    return [_decoded(r, [read(key) for key in r.keys(name, k)], channels) for k, r in enumerate(records)]


def _encoded(each: InputFilter) -> tuple[Filter, list[Tensor]]:
    if isinstance(each, MaskFilter):
        names = tuple(f"mask{k}" for k in range(len(each.masks)))
        return Filter(tensors=names, axis=each.feature_dim, features=each.features), each.masks
    if not isinstance(each, StrategyFilter):
        raise CheckpointError(f"a filter of the class {type(each).__name__} cannot be saved")
    record = Filter(
        tensors=tuple(each.state),
        axis=each.axis,
        strategy=each.strategy.name,
        pattern=str(each.pattern) if isinstance(each.pattern, NM) else each.pattern.sparsity,
        options=each.strategy.options,
        max_tokens=each.max_tokens,
    )
    return record, list(each.state.values())


def _decoded(record: Filter, tensors: list[Tensor], channels: int | None) -> InputFilter:
    if record.strategy is None:
        if len(tensors) != (1 if record.features is None else len(record.features)) or not tensors:
            raise CheckpointError("its input needs one mask, or one for each feature")
        return MaskFilter(tensors, record.features, record.axis)
    if channels is None:
        raise CheckpointError("its input has a strategy, and the model has no linear layer or convolution there")
    strategy = Strategy.find(record.strategy, pattern := parse_pattern(record.pattern), record.options)
    state = dict(zip(record.tensors, tensors, strict=True))
    found = StrategyFilter(
        strategy=strategy,
        pattern=pattern,  # type: ignore[arg-type]
        state=state,
        axis=record.axis,
        max_tokens=record.max_tokens,
    )
    try:
        found.check(channels)
    except PluginError as error:
        raise CheckpointError(f"its saved state does not work: {error}") from error
    return found
