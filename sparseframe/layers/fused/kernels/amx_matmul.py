"""The int8 matmul of a group of tiles on AMX. `packing.py` describes the order in memory.

AMX multiplies zeros faster than vectors can skip them, so a pruned weight is expanded again on its way in. That, the
fetching of the next weights and the finishing of the last product are all spread over the multiplications, since the
vector units would otherwise be idle then.
"""

from collections.abc import Callable

from sparseframe.kernels import Bytes, Floats, Offsets, add, advance, fma, load, retyped, store, times, widen
from sparseframe.kernels.arithmetic import broadcast
from sparseframe.layers.fused.kernels import amx, tables
from sparseframe.layers.fused.kernels.amx import LINE, ROWS
from sparseframe.layers.fused.kernels.codes import plus_integers
from sparseframe.layers.fused.kernels.matmul import activated, integers_at
from sparseframe.layers.fused.kernels.rowwise import gap_of
from sparseframe.layers.fused.kernels.runner import pointer_to, share_of, step_kernel, table_at

_STEP = ROWS * LINE  # words of weights
_LEAD = 2  # steps by which the expansion is ahead, so that its stores have landed
_bytes_at = pointer_to(Bytes)

SCRATCH_FLOATS = ROWS * (tables.WIDEST + tables.AMX_PANEL // 4)


@step_kernel
def amx_matmul(width: int, has_masks: bool) -> Callable[..., None]:
    """The source's first row holds each token's step, and the codes follow."""

    def multiply(
        source: Floats, target: Floats, own: Offsets, call: Offsets, task: Offsets, tile: int, scratch: Floats
    ) -> None:
        slices, panels = own[tables.SLICE_COUNT], own[tables.PANEL_COUNT]
        firsts, starts = integers_at(own[tables.FIRSTS]), integers_at(own[tables.STARTS_OF_SLICES])
        steps = own[tables.PANEL_INPUTS] // 64
        gap = gap_of(own[tables.INPUTS])
        tiles = task[tables.TILES]
        source_stride = tables.WIDEST * call[tables.PASSING_ROWS]
        target_stride = tables.WIDEST * call[tables.KEPT_ROWS] if own[tables.WRITES_KEPT] else source_stride
        gate = own[tables.GATE] * width
        first, end = share_of(slices * ROWS, task)
        sums = retyped(scratch, starts)
        expanded = advance(scratch, ROWS * width)
        rows_per_step = -(-ROWS // max(1, steps - 1))

        # Of the last product, which the next one's start puts in `sums`. The last round only finishes it.
        unfinished = ROWS
        head, token_steps, results = integers_at(0), source, target
        adds = activates = False
        panel, output, member = 0, first, 0
        values = coming = _bytes_at(0)
        lines = 0
        amx.configure()
        for later in range(panels * (end - first) // ROWS * tiles, -1, -1):
            number = panel * slices + output // ROWS
            masks = advance(table_at(own[tables.INDICES]), number * steps * ROWS)
            codes = source
            if later:
                codes = advance(source, member * source_stride + width + (firsts[panel] - 1) * LINE)
                if member == 0:
                    values = advance(_bytes_at(own[tables.VALUES]), 64 * starts[number])
                    coming = advance(_bytes_at(own[tables.VALUES]), 64 * starts[number + 1])
                    lines = -((starts[number] - starts[number + 1]) // (steps * tiles))
            else:
                amx.store_product(sums, width)
            weights = expanded if has_masks else retyped(values, scratch)

            for step in range(-_LEAD if has_masks and member == 0 else 0, steps):
                if later and step >= 0:
                    if step:
                        amx.add_product(
                            advance(weights, step * _STEP), advance(codes, step * LINE * LINE), gap, width, True
                        )
                    else:
                        amx.start_product(weights, codes, gap, width, True, sums)
                    amx.prefetch_lines(coming, lines)
                    coming = advance(coming, 64 * lines)
                if has_masks and later and member == 0 and step + _LEAD < steps:
                    ahead = step + _LEAD
                    amx.prefetch_lines(advance(masks, (steps + ahead) * ROWS), ROWS // 8)
                    values = amx.expand(advance(masks, ahead * ROWS), values, advance(expanded, ahead * _STEP))
                if step > 0 or step == steps - 1:
                    numbers = retyped(head, scratch)
                    for row in range(unfinished, min(ROWS, unfinished + rows_per_step)):
                        total = plus_integers(
                            load(sums, row * width, width), broadcast(advance(head, ROWS + row), 1, 1, width)
                        )
                        scale = broadcast(advance(numbers, 2 * ROWS + row), 1, 1, width)
                        bias = broadcast(advance(numbers, 3 * ROWS + row), 1, 1, width)
                        result = fma(times(widen(total), load(token_steps, 0, width)), scale, bias)
                        if adds:
                            result = add(result, load(results, row * width, width))
                        if activates:
                            result = activated(result, own)
                            if gate:
                                result = times(result, load(results, gate + row * width, width))
                        store(results, row * width, result)
                    unfinished += rows_per_step

            if later:
                unfinished = 0
                head = advance(integers_at(own[tables.HEADS]), 4 * ROWS * number)
                token_steps = advance(source, member * source_stride)
                results = advance(target, member * target_stride + output * width)
                adds = panel > 0 or own[tables.ADDS] != 0
                activates = panel == panels - 1 and own[tables.ACTIVATION] != 0
                member += 1
                if member == tiles:
                    member = 0
                    output += ROWS
                if output == end:
                    output = first
                    panel += 1
        amx.release()

    return multiply
