"""`sparseframe.asp` against masks that Paddle 3.3.1 made, and on the inputs where Paddle is wrong."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import sparseframe as sf
from sparseframe import asp
from sparseframe.asp import CheckMethod, MaskAlgo

REFERENCE = Path(__file__).parent / "reference/paddle_masks.json"
CASES, ARRAYS = json.loads(REFERENCE.read_text()), load_file(REFERENCE.with_suffix(".safetensors"))
Z = np.array([[9, 9, 0, 0], [0, 9, 9, 0], [9, 0, 9, 0], [0, 0, 0, 9]])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["case"])
def test_paddles_masks(case):
    weight, theirs = ARRAYS[f"{case['case']}/input"], ARRAYS[f"{case['case']}/mask"]
    algorithm, n, m = MaskAlgo[case["algo"]], case["n"], case["m"]
    ours = asp.create_mask(weight, algorithm, n, m)
    assert ours.dtype == weight.dtype
    assert asp.check_sparsity(ours, CheckMethod.get_checking_method(algorithm), n, m) is True
    if case["upstream_correct"]:
        assert np.array_equal(ours, theirs)
    elif algorithm is MaskAlgo.MASK_1D:  # Paddle zeroes n
        assert np.array_equal(asp.create_mask(weight, algorithm, m - n, m), theirs)
    else:  # Paddle takes the signed sum
        assert np.abs(weight * ours).sum() > np.abs(weight * theirs).sum()


def test_34_of_the_cases_are_correct():
    assert sum(case["upstream_correct"] for case in CASES) == 34


def test_n_is_the_number_kept_everywhere():
    assert asp.get_mask_1d(np.array([[1, 2, 3, 4]]), 1, 4).tolist() == [[0, 0, 0, 1]]
    for algorithm in asp.get_mask_2d_greedy, asp.get_mask_2d_best:
        assert asp.check_mask_2d(algorithm(np.random.default_rng(0).normal(size=(8, 8)), 3, 4), 3, 4)
    assert not asp.check_mask_2d(1 - np.eye(4), 1, 4)
    assert not asp.check_mask_1d(np.array([0, 1, 1, 1]), 1, 4)


def test_best_goes_by_magnitude_and_prefers_values_to_padding():
    assert asp.get_mask_2d_best([[-9, 1], [2, -8]], 1, 2).tolist() == [[1, 0], [0, 1]]
    assert asp.get_mask_2d_best([[-1, -2, -3, -4, -5]], 2, 4).tolist() == [[0, 0, 1, 1, 1]]


def test_either_a_row_or_a_column_breaks_2d():
    assert not asp.check_mask_2d([[1, 1, 1, 1]], 2, 4)
    assert not asp.check_mask_2d([[1, 1, 0, 0]] * 4, 2, 4)


def test_exactly_n_against_at_most_n():
    greedy = asp.get_mask_2d_greedy(Z, 2, 4)
    assert (greedy.sum(), (greedy * Z).sum(), asp.check_mask_2d(greedy, 2, 4)) == (7, 63, True)
    assert [(asp.get_mask_2d_best(Z, 2, 4, at_most=at_most) * Z).sum() for at_most in (False, True)] == [54, 63]


def test_infinity_is_kept_and_nan_refused():
    block = np.ones((4, 4))
    block[0] = 1, 1, 2, np.inf
    assert asp.get_mask_2d_best(block, 2, 4)[0].tolist() == [0, 0, 1, 1]
    with pytest.raises(sf.TensorError, match="NaN"):
        asp.get_mask_1d([[1, np.nan, 2, 3]], 2, 4)


@pytest.mark.parametrize("shape", [(8, 8, 3, 3), (8, 8, 1, 1), (8, 8, 3)])
def test_a_torch_convolution_gets_a_warning_on_paddles_axes_and_half_on_axis_1(shape):
    weight = np.random.default_rng(0).normal(size=shape)
    with pytest.warns(UserWarning, match="pass axis=1"):
        asp.create_mask(weight)
    mask = asp.create_mask(weight, axis=1)
    assert asp.density(mask) == 0.5 and (mask.reshape(8, 2, 4, -1).sum(2) == 2).all()
    assert asp.check_sparsity(mask, axis=1) and not asp.check_sparsity(weight, axis=1)


def test_2d_blocks_stay_at_one_kernel_position():
    mask = asp.create_mask(np.random.default_rng(0).normal(size=(6, 8, 3, 3)), MaskAlgo.MASK_2D_BEST, axis=1)
    assert mask[:4].sum(0).max() == mask[4:].sum(0).max() == 2


@pytest.mark.parametrize(
    "values", [np.array([-128, 1, 2, 3], np.int8), [9j, 1, 2, 3], np.array([9, 1, 2, 3], np.uint64)]
)
def test_magnitudes_neither_overflow_nor_lose_their_imaginary_part(values):
    assert asp.create_mask(values).tolist() == [1, 0, 0, 1]


@pytest.mark.parametrize("algorithm", MaskAlgo)
def test_n_runs_from_0_to_m(algorithm):
    checker, weight = CheckMethod.get_checking_method(algorithm), np.ones((4, 6))
    assert [asp.create_mask(weight, algorithm, n, 4).mean() for n in (0, 4)] == [0, 1]
    assert [asp.check_sparsity(w, checker, 0, 4) for w in (0 * weight, weight)] == [True, False]
    for n, m in (5, 4), (-1, 4), (0, 0), (1.5, 4):
        with pytest.raises(sf.PatternError, match="from 0 to m"):
            asp.create_mask(weight, algorithm, n, m)


def test_arrays_as_numpy_makes_them():
    weight = np.random.default_rng(0).normal(size=(8, 8))
    expected, frozen = asp.create_mask(weight, "mask_2d_best", np.int64(2), np.int64(4)), weight.copy()
    frozen.flags.writeable = False
    for same in frozen, weight.astype(">f8"), weight.astype(np.longdouble), weight[::-1].copy()[::-1], weight.tolist():
        assert np.array_equal(asp.create_mask(same, MaskAlgo.MASK_2D_BEST), expected)
    assert asp.create_mask(np.ones((0, 4))).shape == (0, 4)
    assert asp.calculate_density([np.nan, -0.0]) == 0.5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: asp.create_mask(np.ones((4,) * 5)), "1 to 4 dimensions"),
        (lambda: asp.get_mask_1d(np.ones((4, 4, 4)), 2, 4), "expected a matrix"),
        (lambda: asp.create_mask(["a"]), "numbers"),
        (lambda: asp.create_mask([1, 2], "mask_2d_gredy"), 'Did you mean "MASK_2D_GREEDY"'),
        (lambda: asp.check_sparsity([1, 2], MaskAlgo.MASK_1D), "expected a CheckMethod"),
        (lambda: asp.density([]), "empty"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(sf.SparseframeError, match=message):
        call()
