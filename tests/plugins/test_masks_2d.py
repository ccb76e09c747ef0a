"""The 2D algorithms and their checker, against brute force, linear programming and plain loops."""

import functools
import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog

import sparseframe as sf
from support import plugin, quick

ALGORITHMS = [("1d", None), ("2d_greedy", None), ("2d_best", None), ("2d_best", {"at_most": True})]


def blocks_of(matrix, m):
    padded = torch.nn.functional.pad(matrix.double(), (0, -matrix.shape[1] % m, 0, -matrix.shape[0] % m))
    return padded.unfold(0, m, m).unfold(1, m, m).reshape(-1, m, m)


@functools.cache
def every_mask(n, m, at_most):
    """In an order that puts the masks with lower indices first."""
    masks = torch.tensor(list(itertools.product([1.0, 0.0], repeat=m * m)), dtype=torch.float64).view(-1, m, m)
    counts = torch.cat([masks.sum(1), masks.sum(2)], 1)
    return masks[(counts <= n).all(1) if at_most else (counts == n).all(1)]


def optimum(block, n, at_most):
    """The constraints are totally unimodular, so the linear program's optimum is that of the masks."""
    m = len(block)
    sums, limits = np.vstack([np.kron(np.eye(m), np.ones(m)), np.kron(np.ones(m), np.eye(m))]), np.full(2 * m, n)
    constraints = {"A_ub": sums, "b_ub": limits} if at_most else {"A_eq": sums, "b_eq": limits}
    return -linprog(-block.flatten().numpy(), bounds=(0, 1), **constraints).fun


def greedy_loop(matrix, n, m):
    mask = np.zeros(matrix.shape, bool)
    for _, i, j in sorted((-abs(value), i, j) for (i, j), value in np.ndenumerate(matrix.numpy())):
        top, left = i - i % m, j - j % m
        mask[i, j] = mask[i, left : left + m].sum() < n and mask[top : top + m, j].sum() < n
    return mask.tolist()


def best(weight, pattern, at_most=False):
    return sf.create_mask(weight, pattern, "2d_best", algorithm_options={"at_most": at_most})


@pytest.mark.parametrize("at_most", [False, True])
@pytest.mark.parametrize(("n", "m"), [(n, m) for m in range(1, 5) for n in range(1, m + 1)])
def test_best_equals_brute_force_and_keeps_the_lower_index(n, m, at_most):
    masks = every_mask(n, m, at_most)
    for weight in torch.randn(7 * m, 9 * m), torch.randint(-2, 3, (7 * m, 9 * m)).float():
        winners = (blocks_of(weight.abs(), m).flatten(1) @ masks.flatten(1).T).argmax(1)
        assert torch.equal(blocks_of(best(weight, f"{n}:{m}", at_most), m), masks[winners])


@quick
@given(st.integers(2, 32), st.integers(1, 40), st.integers(1, 40), st.booleans(), st.integers(0, 2), st.data())
def test_best_reaches_the_optimum_of_a_linear_program(m, rows, columns, at_most, kind, data):
    n, rows, columns = data.draw(st.integers(1, m)), min(rows, 2 * m), min(columns, 2 * m)
    weight = torch.randn(rows, columns)
    weight = [weight, weight.round(), weight * torch.randn(columns).exp() * torch.randn(rows, 1).exp()][kind]
    mask = best(weight, f"{n}:{m}", at_most)
    assert sf.check_sparsity(mask, f"{n}:{m}", "2d")
    for block, kept in zip(blocks_of(weight.abs(), m), blocks_of(mask, m), strict=True):
        assert float((block * kept).sum()) == pytest.approx(optimum(block, n, at_most), rel=1e-7)


@pytest.mark.parametrize(("n", "m"), [(2, 4), (3, 4), (4, 8), (8, 16), (16, 32), (5, 7)])
def test_best_keeps_exactly_n_and_at_most_is_never_below_greedy(n, m):
    weight, pattern = torch.randn(8 * m, 8 * m), f"{n}:{m}"
    for scores in weight, weight.round(), torch.zeros_like(weight):
        kept = blocks_of(best(scores, pattern), m)
        assert (kept.sum(1) == n).all() and (kept.sum(2) == n).all()
    masks = best(weight, pattern, True), best(weight, pattern), sf.create_mask(weight, pattern, "2d_greedy")
    at_most, exact, greedy = (blocks_of(weight.abs() * mask, m).sum((1, 2)) for mask in masks)
    assert (at_most >= torch.maximum(exact, greedy) - 1e-12).all()


@quick
@given(st.sampled_from([2, 3, 4, 4, 4, 5, 8, 16, 32]), st.integers(1, 40), st.integers(1, 40), st.data())
def test_greedy_equals_a_plain_loop_on_ragged_shapes_full_of_ties(m, rows, columns, data):
    n, weight = data.draw(st.integers(1, m)), torch.randint(-5, 6, (rows, columns)).float()
    assert sf.create_mask(weight, f"{n}:{m}", "2d_greedy").tolist() == greedy_loop(weight, n, m)


@pytest.mark.parametrize("algorithm", ["2d_greedy", "2d_best"])
@pytest.mark.parametrize("m", [4, 8, 32])
def test_a_constant_block_keeps_the_lower_indices(algorithm, m):
    half = torch.ones(m // 2, m // 2)
    assert torch.equal(sf.create_mask(torch.ones(m, m), (f"{m // 2}:{m}"), algorithm), torch.block_diag(half, half) > 0)


@pytest.mark.parametrize(
    ("pattern", "algorithm", "options", "dtype"),
    [
        *(("2:4", *choice, dtype) for choice in ALGORITHMS for dtype in (torch.float32, torch.float64)),
        *((pattern, *choice, torch.float32) for pattern in ("1:2", "2:3", "3:4") for choice in ALGORITHMS[:3]),
        *((pattern, "1d", None, torch.float32) for pattern in ("3:7", "4:8", "8:16", "5:32")),
    ],
    ids=str,
)
def test_the_kernels_give_the_masks_of_plain_torch(monkeypatch, threads, pattern, algorithm, options, dtype):
    threads(2)
    whole = torch.randn(2, 60, 32 * 21, dtype=dtype).mul(4).round_()
    weights = [whole.view(120, -1), whole.view(120, -1)[:-1, :-3] + torch.randn(119, 669), whole.permute(1, 2, 0)]
    weights.append(weights[0].clone().index_fill_(1, torch.tensor([5, 600]), math.inf))
    found = [sf.create_mask(weight, pattern, algorithm, algorithm_options=options) for weight in weights]
    monkeypatch.setenv("SPARSEFRAME_KERNELS", "torch")
    for weight, mask in zip(weights, found, strict=True):
        assert torch.equal(mask, sf.create_mask(weight, pattern, algorithm, algorithm_options=options))


@pytest.mark.parametrize(("algorithm", "options"), ALGORITHMS[1:], ids=str)
def test_python_runs_the_solvers_without_kernels(monkeypatch, algorithm, options):
    weight = torch.randn(19, 27)
    expected = sf.create_mask(weight, "4:8", algorithm, algorithm_options=options)
    monkeypatch.setenv("SPARSEFRAME_KERNELS", "torch")
    assert torch.equal(sf.create_mask(weight, "4:8", algorithm, algorithm_options=options), expected)


@pytest.mark.parametrize("pattern", ["2:4", "4:8", 0.7, sf.Blocks(0.5, (3, 5))], ids=str)
@pytest.mark.parametrize("shape", [(37, 301), (2, 2999), (9, 10, 40)])
def test_the_size_of_the_chunks_changes_nothing(monkeypatch, pattern, shape):
    weight, algorithm = torch.randn(shape).mul(3).round(), "2d_best" if isinstance(pattern, str) else None
    expected = sf.create_mask(weight, pattern, algorithm)
    monkeypatch.setattr("sparseframe_masks.chunks._CHUNK_SIZE", 700)
    assert torch.equal(sf.create_mask(weight, pattern, algorithm), expected)
    assert sf.check_sparsity(expected, pattern)


@pytest.mark.parametrize("size", [12, 300])
@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int8, torch.int16, torch.int32, torch.int64], ids=str
)
def test_every_dtype_gives_the_mask_of_float32(dtype, size):
    weight = torch.randint(-128, 128, (size, size))
    for algorithm, options in ALGORITHMS:
        masks = [
            sf.create_mask(weight.to(d), "2:4", algorithm, algorithm_options=options) for d in (dtype, torch.float32)
        ]
        assert torch.equal(*masks)


@pytest.mark.parametrize("algorithm", ["1d", "2d_greedy", "2d_best"])
def test_differences_that_float32_or_float64_would_lose(algorithm):
    for weight in torch.tensor([1, 1 + 1e-12], dtype=torch.float64), torch.tensor([2**63 - 1, -(2**63)]):
        assert sf.create_mask(weight, "1:2", algorithm).tolist() == [False, True]


def test_sums_are_neither_rounded_to_float32_nor_overflowed():
    assert best(torch.tensor([[1, 1], [2e-9, 1e-9]]), "1:2").tolist() == [[False, True], [True, False]]
    for pattern in "2:4", "4:8":
        weight = torch.rand(16, 16, dtype=torch.float64)
        assert torch.equal(best(weight * 2.0**1023, pattern), best(weight, pattern))


@pytest.mark.parametrize("at_most", [False, True])
@pytest.mark.parametrize(("n", "m"), [(2, 4), (4, 8)])
def test_infinity_is_kept_and_the_rest_is_still_the_best(n, m, at_most):
    weight = torch.rand(m, m)
    masks = [
        best(weight.index_put((torch.tensor(0), torch.tensor(3)), torch.tensor(v)), f"{n}:{m}", at_most)
        for v in (-math.inf, 1e3)
    ]
    assert masks[0][0, 3] and torch.equal(*masks)


@pytest.mark.parametrize("size", [8, 512])
@pytest.mark.parametrize(
    ("pattern", "algorithm"),
    [
        ("2:4", "1d"),
        ("4:4", "1d"),
        ("2:4", "2d_greedy"),
        ("2:4", "2d_best"),
        ("4:8", "2d_best"),
        (0.0, None),
        ("50% 2x2", None),
    ],
)
def test_nan_is_refused_by_every_way(pattern, algorithm, size):
    weight = torch.randn(size, size)
    weight[-1, -2] = math.nan
    with pytest.raises(sf.TensorError, match=f"1 of {size**2} values are NaN"):
        sf.create_mask(weight, pattern, algorithm)


@pytest.mark.parametrize("algorithm", ["1d", "2d_greedy", "2d_best"])
@pytest.mark.parametrize("shape", [(1, 7), (256, 256)])
def test_a_pruners_negative_scores_rank_by_value_and_beat_padding(registry, algorithm, shape):
    def below_zero(weight, statistics, pattern, select):
        return weight, select(weight.double().abs() - 8, pattern)

    registry.register(plugin(pruners=[sf.Pruner(name="below_zero", summary="", target=below_zero)]), "test")
    layer = torch.nn.Linear(shape[1], shape[0])
    layer.weight.data = torch.rand(shape)
    expected = sf.create_mask(layer.weight, "2:4", algorithm)
    sf.prune(layer, "2:4", "below_zero", algorithm=algorithm)
    assert torch.equal(layer.weight_mask, expected)


@pytest.mark.parametrize("shape", [(6, 8, 3, 3), (8, 8, 1, 1), (5, 7, 2), (4, 6, 2, 1, 3)])
@pytest.mark.parametrize("algorithm", ["1d", "2d_greedy", "2d_best"])
def test_each_kernel_position_is_blocked_alone(shape, algorithm):
    weight = torch.randn(shape)
    mask = sf.create_mask(weight, "2:4", algorithm)
    assert mask.is_contiguous()
    for position in itertools.product(*map(range, shape[2:])):
        assert torch.equal(mask[:, :, *position], sf.create_mask(weight[:, :, *position], "2:4", algorithm))


def test_a_third_partys_algorithm_gets_one_matrix_at_a_time(registry):
    def checkerboard(scores, pattern):
        assert scores.shape == (5, 6) and (scores >= 0).all()
        return (torch.arange(5)[:, None] + torch.arange(6)) % 2 == 0

    registry.register(
        plugin(mask_algorithms=[sf.MaskAlgorithm(name="c", summary="", checker="2d", target=checkerboard)]), "t"
    )
    assert sf.create_mask(torch.randn(5, 6, 2, 3), "2:4", "c").sum() == 15 * 6


def test_the_2d_checker_on_binary_blocks():
    check = sf.default_registry().get(sf.Checker, "2d").bind()
    blocks = every_mask(4, 4, True).bool()
    assert sum(check(block, sf.NM(2, 4)) is None for block in blocks[::16]) == sum(
        bool((block.sum(0) <= 2).all() and (block.sum(1) <= 2).all()) for block in blocks[::16]
    )
    valid = every_mask(2, 4, True)
    assert len(valid) == 7343 and sf.check_sparsity(valid.view(-1, 4), "2:4", "2d")


@pytest.mark.parametrize(("n", "m"), [(2, 4), (3, 7), (16, 32)])
@pytest.mark.parametrize("size", [32, 35, 320, 323])
def test_the_checkers_find_one_extra_entry_anywhere(n, m, size):
    for row, column in [(0, 0), (size - 1, size - 1), *torch.randint(size, (6, 2)).tolist()]:
        top, left = min(row, size - n - 1) // m * m, min(column, size - n - 1) // m * m
        along, down = torch.zeros(2, size, size)
        along[row, left : left + n] = down[top : top + n, column] = 1
        assert sf.check_sparsity(along, f"{n}:{m}", "2d") and sf.check_sparsity(down, f"{n}:{m}", "2d")
        along[row, left + n] = down[top + n, column] = math.nan
        for checker in "1d", "2d":
            assert f"row {row} has {n + 1} non-zeros in inputs {left} " in str(
                sf.check_sparsity(along, f"{n}:{m}", checker)
            )
        assert sf.check_sparsity(down, f"{n}:{m}", "1d")
        assert f"column {column} has {n + 1} non-zeros in outputs {top} " in str(
            sf.check_sparsity(down, f"{n}:{m}", "2d")
        )


def test_a_violation_names_its_kernel_position():
    weight = torch.zeros(6, 8, 3, 3)
    weight[4, 5:, 1, 2] = weight[0, :, 2, 0] = 1
    assert (
        str(sf.check_sparsity(weight, "2:4")) == "in [:, :, 1, 2], row 4 has 3 non-zeros in inputs 4 to 7; 2:4 allows 2"
    )


@pytest.mark.parametrize("algorithm", ["2d_greedy", "2d_best"])
def test_blocks_above_the_limit_are_refused(algorithm):
    with pytest.raises(sf.PatternError, match="limit of M = 32"):
        sf.create_mask(torch.ones(64, 64), "32:64", algorithm)
