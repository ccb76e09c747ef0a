"""Chooses the weights that a function works on."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

import attrs
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from sparseframe.errors import ConfigError, TensorError, located, suggest
from sparseframe.model import huggingface, layer_types, parted, sharding
from sparseframe.model.axes import Axes
from sparseframe.model.compressed import CompressedLayer
from sparseframe.model.layer_masks import Slot

Globs = str | Sequence[str] | None

OUTPUT_HEAD = "an output head"
LEAST_SPARSITY = 0.05
"""Fewer zeros than this are chance, not pruning."""

# At the top level, also inside the wrappers of torch.compile and DataParallel.
_HEAD = re.compile(r"(_orig_mod\.|module\.)*(classifier|head|lm_head)(\.|$)")


@attrs.frozen(kw_only=True, eq=False)
class Candidate:
    """A weight that can be pruned, or, without an `orientation`, any other matrix.

    `left_out` is why the selection passes over it, if it does. `names` has one entry for each path to it, and for
    a layer of a parted module, the name of the weight that it comes from.
    """

    slot: Slot
    orientation: layer_types.Orientation | None
    names: list[str]
    left_out: str | None = None
    asked_for: bool = False

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def module(self) -> nn.Module:
        return self.slot.module

    @property
    def axes(self) -> Axes:
        with located(self.slot.key):
            return (self.orientation or layer_types.Orientation()).axes(self.slot.weight)


def read_globs(globs: object) -> tuple[str, ...] | None:
    """A lone string is one pattern, never a list of characters."""
    if globs is None:
        return None
    found = tuple(globs) if isinstance(globs, Iterable) and not isinstance(globs, str | dict) else (globs,)
    if not all(isinstance(glob, str) for glob in found):
        raise ConfigError(f"expected a list of patterns for module names, found {globs!r:.80}")
    return found


def is_pruned(weight: Tensor) -> bool:
    return sharding.count_nonzero(weight) <= (1 - LEAST_SPARSITY) * weight.numel()


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise ConfigError(f"expected a torch.nn.Module, not {type(model).__name__}")


def select(model: nn.Module, include: Globs, exclude: Globs) -> list[Candidate]:
    """Every candidate, in order. A pattern covers the modules that it names and all within them."""
    check_model(model)
    sharding.settle(model)
    found: dict[Slot, Candidate] = {}
    old_names: dict[str, list[str]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, parted.Parted):
            own = parted.layer_names(module).items()
            old_names |= {f"{path}.{new}".lstrip("."): [f"{path}.{old}".lstrip(".")] for new, old in own}
        weights = layer_types.weights_of(module)
        matrices = [name for name, p in module.named_parameters(recurse=False) if not is_lazy(p) and p.dim() >= 2]
        names = dict.fromkeys([*weights, *(name for name in matrices if "bias" not in name)])
        for name in names if weights else ["weight"] if matrices or isinstance(module, CompressedLayer) else []:
            slot = Slot(module, name, path)
            candidate = found.setdefault(slot, Candidate(slot=slot, orientation=weights.get(name), names=[]))
            candidate.names.append(slot.label)
            candidate.names.extend(old_names.get(path, ()))
    verdicts = apply_globs([candidate.names for candidate in found.values()], include, exclude)
    chosen = [attrs.evolve(c, left_out=v[0], asked_for=v[1]) for c, v in zip(found.values(), verdicts, strict=True)]
    return _without_adapters(model, chosen, read_globs(include) or ())


def _without_adapters(model: nn.Module, candidates: list[Candidate], include: Sequence[str]) -> list[Candidate]:
    """A pattern for a layer covers its adapters too, so only one that matches nothing but adapters asks for them."""
    modules = adapter_modules(model)
    adapters = {k for k, candidate in enumerate(candidates) if candidate.module in modules}
    for glob in include if adapters else ():
        hits = matches("include", glob, [candidate.names for candidate in candidates])
        if all(candidates[k].module in modules for k in hits):
            adapters -= hits
    reason = "an adapter; to take it, give include a pattern that matches only adapters"
    return [attrs.evolve(c, left_out=c.left_out or reason) if k in adapters else c for k, c in enumerate(candidates)]


def apply_globs(names: Sequence[Sequence[str]], include: Globs, exclude: Globs) -> list[tuple[str | None, bool]]:
    """For each layer, given by all of its names: why it is left out, if it is, and whether `include` matches it."""
    include = read_globs(include)
    exclude = read_globs(exclude)
    if include == ():
        raise ConfigError("include is an empty list, which selects nothing; leave it out to select every layer")
    included = {k for glob in include or () for k in matches("include", glob, names)}
    excluded = {k for glob in exclude or () for k in matches("exclude", glob, names)}
    return [
        ("excluded" if k in excluded else "not included" if include and k not in included else None, k in included)
        for k in range(len(names))
    ]


def matches(key: str, glob: str, names: Sequence[Sequence[str]]) -> set[int]:
    """The numbers of the layers that `glob` covers. Raises `ConfigError` if there is none."""
    hits = {k for k, own in enumerate(names) if any(fnmatchcase(n, glob) or fnmatchcase(n, f"{glob}.*") for n in own)}
    if not hits:
        raise ConfigError(f'{key}: "{glob}" matches no layer. {_advice(glob, [own[0] for own in names])}')
    return hits


def skipped_by_default(model: nn.Module) -> dict[nn.Module, str]:
    """The layers that are pruned only on request, and what they are."""
    heads = {module for name, module in model.named_modules() if _HEAD.match(name)}
    found: dict[nn.Module, str] = {}
    for module in model.modules():
        if huggingface.is_model(module):
            heads |= huggingface.head_modules(module)
        if re.search(r"Patch\w*Embed|(Vision|Conv)Embedding", type(module).__name__):
            found |= {part: "an embedding" for part in module.modules() if isinstance(part, layer_types.CONVOLUTIONS)}
    return found | dict.fromkeys(heads, OUTPUT_HEAD) | dict.fromkeys(adapter_modules(model), "an adapter")


def type_problem(candidate: Candidate) -> str | None:
    """Why a module with a matrix has no weight that can be pruned."""
    if candidate.orientation is not None:
        return None
    if isinstance(candidate.module, CompressedLayer):
        return "already compressed" if candidate.module.format != "core:removed" else "removed by shrink"
    if isinstance(candidate.module, nn.Embedding | nn.EmbeddingBag):
        return "an embedding"
    if isinstance(candidate.module, layer_types.TRANSPOSED_CONVOLUTIONS):
        return "a transposed convolution with groups"
    if candidate.slot.name != "weight":
        return f"it is not one of {type(candidate.module).__name__}'s known weights; register_layer_type adds one"
    return f"{type(candidate.module).__name__} is not a layer type that can be pruned; register_layer_type adds one"


def weight_problem(slot: Slot) -> str | None:
    """Why the weight cannot be read and written as a plain tensor, if it cannot."""
    weight = slot.module._parameters.get(slot.name)
    if weight is None:
        if not hasattr(type(slot.module), slot.name) and getattr(slot.module, slot.name, None) is None:
            return f"it has no parameter {slot.name}"
        return "its weight is computed by a parametrization or a hook; remove that first"
    if isinstance(weight, nn.UninitializedParameter) or weight.is_meta:
        return "its weight has no values yet"
    ordinary = type(weight) is nn.Parameter or sharding.is_sharded(weight)
    if not ordinary or not weight.is_floating_point() or weight.is_sparse or weight.is_sparse_csr:
        return "its weight is not an ordinary dense float tensor"
    if weight.element_size() < 2:
        return f"its weight is {weight.dtype}, which torch cannot mask"
    if weight.dim() < 2:
        raise TensorError(f"{slot.key} has the shape {list(weight.shape)}, and only matrices can be pruned")
    return "its weight is empty" if weight.numel() == 0 else None


def _advice(glob: str, names: list[str]) -> str:
    parts = [name.split(".") for name in names]
    inner = [f"*.{part}.*" for path in parts for part in path[1:-1] if not part.isdigit()]
    return suggest(glob, [*names, *(f"*.{path[-1]}" for path in parts if len(path) > 1), *inner])


_NAME = re.compile(r"(^|\.)(lora_(A|B|a|b|up|down|magnitude_vector)|prompt_encoder)(\.|$)")


def adapter_modules(model: nn.Module) -> set[nn.Module]:
    """All that peft adds around a base layer, and whatever has LoRA's usual names."""
    found = {module for name, module in model.named_modules() if _NAME.search(name)}
    for module in model.modules():
        if hasattr(type(module), "adapter_layer_names") and (base := module._modules.get("base_layer")) is not None:
            found |= set(module.modules()) - set(base.modules())
    return found
