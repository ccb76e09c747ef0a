"""Finds a model's transformer blocks, tries each on a probe, and sets those up to run fused that can."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress

import attrs
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from sparseframe.layers.convolution.layer import CompressedConvolution
from sparseframe.layers.convolution.region import Region, region_owners
from sparseframe.layers.fused.arguments import Arguments
from sparseframe.layers.fused.decoder.decoder import Decoder
from sparseframe.layers.fused.decoder.recognition import horizon_for, recognise_decoder
from sparseframe.layers.fused.examples import ExampleCalls, guessed_arguments
from sparseframe.layers.fused.matching import spread_values
from sparseframe.layers.fused.obstacles import obstacle, tile_obstacle
from sparseframe.layers.fused.padding import may_skip_padding
from sparseframe.layers.fused.plan import Sublayer
from sparseframe.layers.fused.probing import Trace
from sparseframe.layers.fused.recognition import Unrecognised, recognise
from sparseframe.layers.fused.stack import Stack
from sparseframe.model import huggingface, interception, layers, structure
from sparseframe.model.compressed import CompressedLayer
from sparseframe.model.packed import PackedModule
from sparseframe.model.parted import Parted

_LISTS = nn.ModuleList | nn.Sequential
# Counts of linear layers
_FEWEST_IN_MLP = 2
_MOST_IN_MLP = 3
_FEWEST_IN_BLOCK = 4


@attrs.frozen(kw_only=True)
class BlockReport:
    """`fused` is "block", "mlp" or None. `note` says why it is not more. If it `skips_padding`, that becomes zeros."""

    name: str
    fused: str | None
    note: str | None = None
    skips_padding: bool = False


@attrs.frozen(eq=False)
class Fusion:
    """The `stacks` by their owners and the `decoders` by their models, which have not been put in yet.

    The `regions` are the modules around compressed convolutions.
    """

    stacks: dict[nn.Module, Stack] = attrs.Factory(dict)
    reports: tuple[BlockReport, ...] = ()
    decoders: dict[nn.Module, Decoder] = attrs.Factory(dict)
    notes: tuple[str, ...] = ()
    regions: Sequence[nn.Module] = ()

    def install(self, model: nn.Module) -> None:
        unfuse(model)
        for owner, stack in self.stacks.items():
            stack.install(owner)
        for language_model, decoder in self.decoders.items():
            interception.intercept(language_model, decoder)
        for module in self.regions:
            interception.intercept(module, Region())


def plan_fusion(model: nn.Module, replacements: dict[nn.Module, nn.Module]) -> Fusion:
    """For the model as it will be with the `replacements`. It is not changed."""
    copied = layers.shallow_copy(model)
    originals = dict(zip(copied.modules(), model.modules(), strict=True))
    layers.replace(copied, {copy: replacements[m] for copy, m in originals.items() if m in replacements})
    names = {module: name for name, module in copied.named_modules()}
    found: dict[nn.Module, list[nn.Module]] = {}
    for owner, block in dict.fromkeys(_blocks(copied)):
        found.setdefault(owner, []).append(block)

    stacks = {}
    reports = []
    decoders = {}
    notes = []
    calls = ExampleCalls(copied, [block for blocks in found.values() for block in blocks])
    for owner, blocks in found.items():
        if not any(_is_compressed_matrix(module) for block in blocks for module in block.modules()):
            continue
        tried = {block: _tried(block, names[block], calls) for block in blocks}
        language_model = _language_model(copied, owner)
        hindrance = None if language_model is None else _decoding_obstacle(language_model, tried)
        decodes = language_model is not None and hindrance is None
        tried = {block: _for_tiles(block, each, decodes) for block, each in tried.items()}
        whole = [block for block, each in tried.items() if each.report.fused == "block" and not each.report.note]
        skips_padding = may_skip_padding(copied, whole) if whole else not huggingface.is_model(copied)
        for block, each in tried.items():
            reports.append(attrs.evolve(each.report, skips_padding=skips_padding and block in whole))
        usable = {block: each for block, each in tried.items() if each.is_usable}
        if usable:
            stacks[originals[owner]] = Stack(
                [originals[block] for block in usable],
                [originals[mlp] for each in usable.values() for mlp in each.mlps],
                {
                    originals.get(up, up): originals.get(down, down)
                    for each in usable.values()
                    for up, down in each.pairs
                },
                skips_padding,
            )
        if language_model is not None:
            name = names[language_model] or "the model"
            if hindrance:
                notes.append(f"With a cache, as in generate, {name} runs layer by layer: {hindrance}.")
            else:
                notes.append(f"With a cache, as in generate, {name} takes one call of the kernels for each token.")
                decoders[originals[language_model]] = Decoder(stacks[originals[owner]])
    taken = {*stacks, *decoders, *(module for stack in stacks.values() for module in stack.members())}
    regions = [originals[each] for each in region_owners(copied, {m for m in originals if originals[m] in taken})]
    if regions:
        notes.append(
            "In eval mode and without gradients, convolutions run fused with their norms, sums and activations."
        )
    return Fusion(stacks, tuple(reports), decoders, tuple(notes), regions)


def is_fused(model: nn.Module) -> bool:
    return any(isinstance(interception.handler_of(module), Stack | Region) for module in model.modules())


def stacks_of(model: nn.Module) -> dict[nn.Module, Stack]:
    """By their owners."""
    handlers = {module: interception.handler_of(module) for module in model.modules()}
    return {module: handler for module, handler in handlers.items() if isinstance(handler, Stack)}


def unfuse(model: nn.Module) -> None:
    for module in model.modules():
        interception.release(module)
    structure.skip_unread_tokens(model)


def _language_model(model: nn.Module, owner: nn.Module) -> nn.Module | None:
    """The one with a head whose blocks `owner` calls."""
    for module in filter(huggingface.is_model, model.modules()):
        has_head = hasattr(module, "generate") and module.get_output_embeddings() is not None  # type: ignore[operator]
        if has_head and (huggingface.decodes(module) or huggingface.is_causal_language_model(module)):
            if owner in module.children() and not huggingface.decodes(module):
                return module
            if module.get_decoder() is owner:  # type: ignore[operator]
                return module
    return None


def _decoding_obstacle(model: nn.Module, tried: "dict[nn.Module, _Tried]") -> str | None:
    if any(parameter.dtype in (torch.bfloat16, torch.float16) for parameter in model.parameters()):
        return (
            "it is in half precision; model.float() before compress is faster, and low-precision weights stay as small"
        )
    if any(each.report.fused != "block" for each in tried.values()) and not huggingface.decodes(model):
        return "not all of its blocks are fused"
    sublayers = [sublayer for each in tried.values() for sublayer in each.sublayers]
    try:
        recognise_decoder(model, list(tried), sublayers, horizon_for(model, 1))
    except Unrecognised as error:
        return str(error)
    return None


def _blocks(model: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Each block, after the module that calls it. A model with no list of blocks may be one, or hold single ones."""
    listed = list(_listed(model, None))
    yield from listed or ((block, block) for block in _single(model))


def _listed(module: nn.Module, caller: nn.Module | None) -> Iterator[tuple[nn.Module, nn.Module]]:
    """The members of lists. A member that has a list of whole blocks itself is a stage, and no block."""
    caller = caller if isinstance(module, nn.ModuleList | nn.ModuleDict) else module
    for child in module.children():
        inner = list(_listed(child, caller))
        is_member = isinstance(module, _LISTS) and caller is not None and _may_be_block(child, _FEWEST_IN_MLP)
        is_stage = bool(inner) and all(_may_be_block(block, _FEWEST_IN_BLOCK) for _, block in inner)
        yield from [(caller, child)] if is_member and not is_stage else inner  # type: ignore[misc]


def _single(module: nn.Module) -> Iterator[nn.Module]:
    """The innermost modules with two norms, and with layers enough for attention and an MLP."""
    inner = [block for child in module.children() for block in _single(child)]
    is_block = _may_be_block(module, _FEWEST_IN_BLOCK) and sum(map(_may_be_norm, module.modules())) >= 2
    yield from inner or [module] * (is_block and not isinstance(module, nn.Sequential))


def _may_be_block(module: nn.Module, fewest: int) -> bool:
    is_called = not isinstance(module, nn.ModuleList | nn.ModuleDict)
    return is_called and _matrices(module) >= fewest and any(map(_may_be_norm, module.modules()))


def _matrices(module: nn.Module) -> int:
    kinds = (*layers.linear_types(), nn.MultiheadAttention)
    own = (each for each in module.modules() if not isinstance(each, Parted))
    return sum(isinstance(each, kinds) or _is_compressed_matrix(each) for each in own)


def _is_compressed_matrix(module: nn.Module) -> bool:
    return isinstance(module, CompressedLayer) and not isinstance(module, CompressedConvolution)


def _may_be_norm(module: nn.Module) -> bool:
    """Only a probe can tell. This leaves out models such as convolutional ones, which need no word in the report."""
    has_vectors = {parameter.dim() for parameter in module.parameters(recurse=False) if not is_lazy(parameter)} == {1}
    is_own = has_vectors and not isinstance(module, PackedModule) and not module._buffers
    return is_own or "layernorm" in (name := type(module).__name__.lower()) or "rmsnorm" in name


@attrs.frozen(eq=False)
class _Tried:
    report: BlockReport
    is_usable: bool = False
    mlps: Sequence[nn.Module] = ()
    pairs: Sequence[tuple[nn.Module, nn.Module]] = ()
    sublayers: Sequence[Sublayer] = ()


def _tried(block: nn.Module, name: str, calls: ExampleCalls) -> _Tried:
    """Its MLP is fused by itself too, for the calls that the whole block cannot serve, such as some with a cache."""
    if not any(map(_is_compressed_matrix, block.modules())):
        return _Tried(BlockReport(name=name, fused=None, note="none of its layers is compressed"))
    if reason := obstacle(block):
        return _Tried(BlockReport(name=name, fused=None, note=reason))
    arguments = calls.of(block)
    mlps = [mlp for child in block.children() for mlp in _mlps(child)]
    inside = {module for mlp in mlps for module in mlp.modules()}
    pairs = [] if arguments is None else [pair for pair in _pairs(block, arguments) if pair[0] not in inside]
    try:
        if arguments is None:
            raise Unrecognised("it takes arguments that only a call can show, and is tried again then")
        form = recognise(block, arguments, arguments.leaves[0].shape)
        used = {id(each.linear.holder) for sublayer in form.sublayers for each in sublayer.projections()}
        if len(used) < _matrices(block):
            raise Unrecognised("some of its layers, as for cross-attention, take arguments that the kernels do not")
    except Unrecognised as error:
        report = BlockReport(name=name, fused="mlp" if mlps or pairs else None, note=str(error))
        return _Tried(report, True, mlps, pairs)
    return _Tried(BlockReport(name=name, fused="block" if form.attends else "mlp"), True, mlps, pairs, form.sublayers)


def _for_tiles(block: nn.Module, tried: _Tried, decodes: bool) -> _Tried:
    reason = tile_obstacle(block) if tried.is_usable else None
    if any(getattr(each.mixer, "cap", None) for each in tried.sublayers):
        if not decodes:
            report = attrs.evolve(tried.report, fused="mlp", note="its attention's scores are capped")
            return attrs.evolve(tried, report=report)
        reason = reason or "its attention's scores are capped"
    if reason is None:
        return tried
    if decodes:
        return attrs.evolve(
            tried, report=attrs.evolve(tried.report, fused="block", note=f"only for calls with a cache; {reason}")
        )
    return _Tried(BlockReport(name=tried.report.name, fused=None, note=reason))


def _mlps(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that are an MLP, with or without its norm and its residual sum."""
    count = _matrices(module)
    if count < _FEWEST_IN_MLP:
        return
    arguments = guessed_arguments(module) if count <= _MOST_IN_MLP else None
    with suppress(Unrecognised):
        if arguments is not None and not recognise(module, arguments, arguments.leaves[0].shape).attends:
            yield module
            return
    for child in module.children():
        yield from _mlps(child)


def _pairs(block: nn.Module, arguments: Arguments) -> Iterator[tuple[nn.Module, nn.Module]]:
    """The layers between which lies one of torch's activations, and nothing else."""
    generator = torch.Generator().manual_seed(0)
    trace = Trace(block, lambda number, shape: spread_values(shape, generator))
    with suppress(Exception):  # then it has none
        trace.run(lambda copy: arguments.call(copy, {}))
    for up, down in itertools.pairwise(trace.matmuls):
        is_mlp = any(torch.equal(up.output, x) and torch.equal(y, down.input) for x, y in trace.activations)
        if is_mlp and up.linear.layer is not None and down.linear.layer is not None:
            yield up.linear.layer, down.linear.layer
