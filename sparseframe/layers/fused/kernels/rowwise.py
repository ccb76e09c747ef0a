"""The steps that work on each token by itself: reading, writing, norms and rounding."""

from collections.abc import Callable

from sparseframe.kernels import Floats, Offsets, add, advance, fma, load, store, subroutine, times, zeros
from sparseframe.kernels.arithmetic import divided, filled, minus, square_root
from sparseframe.kernels.low_precision import BYTE_BIAS, larger_sizes
from sparseframe.layers.fused.kernels import tables
from sparseframe.layers.fused.kernels.amx import store_lines
from sparseframe.layers.fused.kernels.codes import factors_for, octets, quads, steps_for
from sparseframe.layers.fused.kernels.runner import bits_of, floats_at, number_at, share_of, step_kernel, table_at
from sparseframe.layers.fused.plan import Norm

_LINE = 16  # floats in a cache line


@step_kernel
def transfer(width: int, writes: bool) -> Callable[..., None]:
    """Reads a tile's tokens from the call's input, with zeros in the spare lanes, or `writes` them to its output."""
    field = tables.OUTPUT if writes else tables.INPUT

    def transfer_tile(
        source: Floats, target: Floats, own: Offsets, call: Offsets, task: Offsets, tile: int, scratch: Floats
    ) -> None:
        features = own[0]
        first = tile * tables.WIDEST
        count = min(width, call[tables.TOKENS] - first)
        sequences = advance(table_at(call[tables.SEQUENCE_OF]), first)
        positions = advance(table_at(call[tables.POSITION_OF]), first)
        first_feature, end = share_of(features, task)
        for start in range(first_feature, end, _LINE):
            stop = min(end, start + _LINE)
            if not writes and count < width:
                for feature in range(start, stop):
                    store(target, feature * width, zeros(width))
            for lane in range(count):
                offset = sequences[lane] * call[field + 1] + positions[lane] * call[field + 2]
                token = advance(floats_at(call[field]), offset)
                for feature in range(start, stop):
                    if writes:
                        token[feature] = source[feature * width + lane]
                    else:
                        target[feature * width + lane] = token[feature]

    return transfer_tile


def norm_fields(norm: Norm) -> list[int]:
    return [len(norm.weight), norm.centres, bits_of(norm.epsilon), norm.weight.data_ptr(), norm.bias.data_ptr()]


@step_kernel
def norm(width: int) -> Callable[..., None]:
    """Layer norm, or RMS norm if the mean is left in. It may add the result to the target."""

    def normalize(
        source: Floats, target: Floats, own: Offsets, call: Offsets, task: Offsets, tile: int, scratch: Floats
    ) -> None:
        features, centres = own[tables.FEATURES], own[tables.CENTRES]
        weight, bias = floats_at(own[tables.NORM_WEIGHT]), floats_at(own[tables.NORM_BIAS])
        epsilon = filled(number_at(own, tables.EPSILON), width)
        share = filled(1 / features, width)
        mean = zeros(width)
        if centres:
            for feature in range(features):
                mean = add(mean, load(source, feature * width, width))
            mean = times(mean, share)
        squares = zeros(width)
        for feature in range(features):
            centred = minus(load(source, feature * width, width), mean)
            squares = fma(centred, centred, squares)
        factor = divided(filled(1.0, width), square_root(fma(squares, share, epsilon)))
        for feature in range(features):
            normal = times(minus(load(source, feature * width, width), mean), factor)
            result = fma(normal, filled(weight[feature], width), filled(bias[feature], width))
            if own[tables.NORM_ADDS]:
                result = add(result, load(target, feature * width, width))
            store(target, feature * width, result)

    return normalize


@subroutine
def gap_of(features: int) -> int:
    """The words that codes for AMX take for 16 tokens. It reads a little past the last of them."""
    return (features + 7) // 8 * 2 * _LINE


@step_kernel
def rounding(width: int, order: str) -> Callable[..., None]:
    """Writes a row with each token's step, and then the codes: as "quads", "octets", or "lines" of quads for AMX.

    It reads whole octets: the rest has no weights.
    """
    as_octets = order == "octets"
    as_lines = order == "lines"

    def round_tile(
        source: Floats, target: Floats, own: Offsets, call: Offsets, task: Offsets, tile: int, scratch: Floats
    ) -> None:
        features = own[0]
        peaks = zeros(width)
        for feature in range(features):
            peaks = larger_sizes(peaks, load(source, feature * width, width))
        store(target, 0, steps_for(peaks))
        factors = factors_for(peaks)
        for feature in range(0, features, 8):
            first = quads(advance(source, feature * width), factors, BYTE_BIAS)
            second = quads(advance(source, (feature + 4) * width), factors, BYTE_BIAS)
            codes = advance(target, (1 + feature // 4) * width)
            if as_lines:
                lines = advance(target, width + feature // 4 * _LINE)
                store_lines(lines, gap_of(features), first)
                store_lines(advance(lines, _LINE), gap_of(features), second)
            elif as_octets:
                store(codes, 0, octets(first, second))
            else:
                store(codes, 0, first)
                store(codes, width, second)

    return round_tile
