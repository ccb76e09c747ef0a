import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sparseframe as sf
from support import quick


def brute_force(rows, n, m):
    masks = []
    for row in rows:
        groups = [range(start, min(start + m, len(row))) for start in range(0, len(row), m)]
        kept = {k for group in groups for k in sorted(group, key=lambda k, row=row: (-abs(row[k]), k))[:n]}
        masks.append([k in kept for k in range(len(row))])
    return masks


@quick
@given(st.integers(1, 6), st.integers(1, 70), st.integers(1, 32), st.data())
def test_1d_equals_brute_force_on_ragged_rows_full_of_ties(rows, columns, m, data):
    n = data.draw(st.integers(1, m))
    weight = torch.randint(-3, 4, (rows, columns)).float()
    mask = sf.create_mask(weight, f"{n}:{m}")
    assert mask.tolist() == brute_force(weight.tolist(), n, m)
    assert sf.check_sparsity(weight * mask, f"{n}:{m}")


@quick
@given(st.integers(1, 9), st.integers(1, 30), st.floats(0, 0.999))
def test_unstructured_keeps_an_exact_count_of_the_best(rows, columns, sparsity):
    weight = torch.randint(-3, 4, (rows, columns)).float()
    kept = weight.numel() - round(sparsity * weight.numel())
    mask = sf.create_mask(weight, sparsity)
    assert mask.flatten().tolist() == brute_force([weight.flatten().tolist()], kept, weight.numel())[0]
    assert sf.check_sparsity(mask, sparsity)


@pytest.mark.parametrize(("pattern", "expected"), [("1:4", [0, 0, 0, 1]), ("3:4", [0, 1, 1, 1])])
def test_n_counts_the_kept(pattern, expected):
    assert sf.create_mask(torch.tensor([1.0, 2, 3, 4]), pattern).tolist() == expected


def test_groups_run_along_the_input_channels():
    weight = torch.randn(6, 8, 3, 3)
    assert (sf.create_mask(weight, "2:4").view(6, 2, 4, 3, 3).sum(2) == 2).all()
    by_column = sf.create_mask(torch.randn(8, 5), "2:4", axis=0)
    assert (by_column.view(2, 4, 5).sum(1) == 2).all()
    assert sf.check_sparsity(by_column, "2:4", axis=0)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("pattern", ["2:4", 0.5])
def test_every_dtype_ranks_by_magnitude(dtype, pattern):
    assert sf.create_mask(torch.tensor([[-128, 1, 2, 3]], dtype=dtype), pattern).tolist() == [[1, 0, 0, 1]]


def test_a_threshold_over_more_values_than_quantile_takes():
    assert int(sf.create_mask(torch.rand(2**24 + 1), 0.75).sum()) == 2**22


def test_infinity_is_kept_and_nan_refused():
    assert sf.create_mask(torch.tensor([1, -math.inf, 3, 2]), "1:4").tolist() == [0, 1, 0, 0]
    with pytest.raises(sf.TensorError, match="1 of 4 values are NaN"):
        sf.create_mask(torch.tensor([1, math.nan, 3, 2]), "2:4")


def test_the_checker_names_the_first_violation():
    weight = torch.zeros(3, 7)
    weight[1, 4:] = weight[2, :4] = 1
    result = sf.check_sparsity(weight, "2:4")
    assert not result
    assert result.violation == "row 1 has 3 non-zeros in inputs 4 to 6; 2:4 allows 2"
    assert str(sf.check_sparsity(weight, 0.9)) == "14 of 21 values are zero; 90% needs 19"


def test_density():
    dense = torch.tensor([[0.0, 2, 0, 0], [0, 0, -1, 0]])
    assert sf.calculate_density(dense) == sf.calculate_density(dense.to_sparse()) == 0.25
    with pytest.raises(sf.TensorError, match="empty"):
        sf.calculate_density(torch.empty(0, 3))


@pytest.mark.parametrize(
    "pattern",
    ["5:4", "0:4", "-1:4", "2:0", "2:4:8", "2/4", "", "2:4096", 1, 1.0, 90, -0.1, math.nan, True, None, "120%"],
)
def test_impossible_patterns_are_refused(pattern):
    with pytest.raises(sf.PatternError):
        sf.create_mask(torch.ones(4, 4), pattern)


@pytest.mark.parametrize("spelling", ["90%", " 90 % ", "0.9", sf.Unstructured(0.9)])
def test_spellings_of_a_share(spelling):
    assert sf.Prune(spelling) == sf.Prune(0.9)


def test_an_algorithm_must_suit_the_pattern():
    with pytest.raises(sf.PatternError, match='"1d" takes n:m patterns, not 50%'):
        sf.create_mask(torch.ones(4, 4), 0.5, algorithm="1d")


@pytest.mark.parametrize("bad", [[1.0, 2.0], torch.tensor(1.0), torch.ones(4, dtype=torch.complex64)])
def test_what_cannot_be_ranked_is_refused(bad):
    with pytest.raises(sf.TensorError):
        sf.create_mask(bad, "2:4")


@quick
@given(st.integers(1, 12), st.integers(1, 12), st.integers(1, 5), st.integers(1, 5), st.floats(0, 0.99))
def test_blocks_equal_a_plain_loop_on_ragged_shapes(rows, columns, height, width, sparsity):
    weight, pattern = torch.randint(-3, 4, (rows, columns)).double(), sf.Blocks(sparsity, (height, width))
    places = [
        (slice(r, r + height), slice(c, c + width)) for r in range(0, rows, height) for c in range(0, columns, width)
    ]
    expected = torch.zeros(rows, columns, dtype=torch.bool)
    for place in sorted(places, key=lambda p: -weight[p].abs().mean())[: len(places) - round(sparsity * len(places))]:
        expected[place] = True
    assert torch.equal(sf.create_mask(weight, pattern), expected)
    assert sf.check_sparsity(weight * expected, pattern)


def test_blocks_of_a_convolution_compete_across_kernel_positions():
    weight = torch.rand(6, 8, 2) + torch.tensor([1.0, 0.0])
    assert torch.equal(sf.create_mask(weight, sf.Blocks(0.5, (4, 4))), weight >= 1)


def test_scattered_zeros_are_no_blocks():
    scattered = sf.create_mask(torch.randn(255, 324), 0.5)
    assert not sf.check_sparsity(scattered, sf.Blocks(0.5, (8, 1)))
    assert str(sf.check_sparsity(torch.eye(4), "75% 2x2")) == "2 of 4 blocks are all zero; 75% in 2x2 blocks needs 3"


@pytest.mark.parametrize("spelling", ["75% in 4x2 blocks", "0.75 4 X 2", " 75 % 4x2 ", sf.Blocks("75%", [4, 2])])
def test_spellings_of_blocks(spelling):
    assert sf.Prune(spelling).pattern == sf.Blocks(0.75, (4, 2))


@pytest.mark.parametrize(
    "arguments", [(1, (4, 4)), ("2:4", (4, 4)), (0.5, 4), (0.5, (0, 4)), (0.5, (2.5, 4)), (0.5, (1, 2, 3))]
)
def test_impossible_blocks_are_refused(arguments):
    with pytest.raises(sf.PatternError):
        sf.Blocks(*arguments)
