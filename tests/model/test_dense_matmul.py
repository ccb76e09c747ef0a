"""The dense kernel against torch's matmul, on whole numbers, for which both are exact."""

import random

import pytest
import torch

from sparseframe.kernels.dense import ROWS, dense_matmul


def assert_right(seed):
    choose = random.Random(seed).choice

    def matrix(rows, columns):
        wide = torch.randint(-9, 10, (rows + 1, 2 * columns)).float()
        ways = [wide[1:, :columns], wide[1:, :columns].T.contiguous().T, wide[:-1, ::2], wide[:1, ::2].expand(rows, -1)]
        return choose(ways)

    for _ in range(12):
        rows, outputs, inputs = map(choose, ([ROWS, 7, 197, 768, 769, 1600], [1, 63, 64, 130], [1, 7, 384, 391, 800]))
        x, weight, bias = matrix(rows, inputs), matrix(outputs, inputs), choose([None, torch.arange(float(outputs))])
        assert torch.equal(dense_matmul(x, weight, bias), torch.nn.functional.linear(x, weight, bias))


@pytest.mark.parametrize("seed", range(6))
def test_any_shapes_and_strides(seed, threads):
    threads(1 + seed % 3)
    assert_right(seed)


def test_leading_axes_stay_and_the_result_may_be_written_to_under_autograd():
    x, weight = torch.randn(5, 3, 8).transpose(0, 1), torch.randn(4, 8)
    found = dense_matmul(x, weight, None)
    torch.testing.assert_close(found, x @ weight.T)
    assert found._base is None
