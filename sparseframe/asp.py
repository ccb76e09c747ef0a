"""Paddle's mask utilities (`paddle.incubate.asp`): NumPy arrays in and out, on Paddle's axes.

Here `n` is always the number kept of every `m`. docs/migrating.md lists the differences.

>>> create_mask(np.array([[1.0, -4.0, 2.0, 3.0]]), MaskAlgo.MASK_1D, n=1, m=4)
array([[0., 1., 0., 0.]])
"""

import enum
import warnings
from numbers import Integral
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from sparseframe.errors import ConfigError, PatternError, TensorError, suggest
from sparseframe.host.patterns import NM
from sparseframe.pruning.masks import tensors

__all__ = [
    "CheckMethod",
    "MaskAlgo",
    "calculate_density",
    "check_mask_1d",
    "check_mask_2d",
    "check_sparsity",
    "create_mask",
    "density",
    "get_mask_1d",
    "get_mask_2d_best",
    "get_mask_2d_greedy",
]

_Choice = TypeVar("_Choice", bound=enum.Enum)


class MaskAlgo(enum.Enum):
    """The mask algorithms. Each value is the name of its function."""

    MASK_1D = "get_mask_1d"
    MASK_2D_GREEDY = "get_mask_2d_greedy"
    MASK_2D_BEST = "get_mask_2d_best"


class CheckMethod(enum.Enum):
    """The checkers. Each value is the name of its function."""

    CHECK_1D = "check_mask_1d"
    CHECK_2D = "check_mask_2d"

    @staticmethod
    def get_checking_method(mask_algo: MaskAlgo | str) -> "CheckMethod":
        """Find the checker that goes with a mask algorithm.

        :param mask_algo: A member of `MaskAlgo`, or its name.
        :returns: The checker that its masks pass.
        :raises ConfigError: If there is no such algorithm.
        """
        return CheckMethod.CHECK_1D if _member(MaskAlgo, mask_algo) is MaskAlgo.MASK_1D else CheckMethod.CHECK_2D


def get_mask_1d(mat: ArrayLike, n: int, m: int) -> NDArray[Any]:
    """Keep the `n` largest magnitudes of every `m` in each row.

    :param mat: A matrix.
    :param n: How many values are kept of every `m`.
    :param m: The size of a group.
    :returns: Ones and zeros, in the matrix's shape and dtype.
    :raises PatternError: If `n` is not from 0 to `m`.
    :raises TensorError: If the array has the wrong rank or holds no numbers.
    """
    return create_mask(_matrix(mat), MaskAlgo.MASK_1D, n, m)


def get_mask_2d_greedy(mat: ArrayLike, n: int, m: int) -> NDArray[np.float64]:
    """Keep up to `n` values in each row and column of every `m` x `m` block, the largest magnitude first.

    :param mat: A matrix.
    :param n: How many values are kept of every `m`.
    :param m: The size of a group.
    :returns: Ones and zeros, as float64 in the matrix's shape.
    :raises PatternError: If `n` is not from 0 to `m`.
    :raises TensorError: If the array has the wrong rank or holds no numbers.
    """
    return _mask(_matrix(mat), "2d_greedy", n, m, None, None).astype(np.float64)


def get_mask_2d_best(mat: ArrayLike, n: int, m: int, *, at_most: bool = False) -> NDArray[np.float64]:
    """Keep the largest sum of magnitudes that has `n` values in each row and column of every `m` x `m` block.

    :param mat: A matrix.
    :param n: How many values are kept of every `m`.
    :param m: The size of a group.
    :param at_most: Whether a row or column may keep fewer than `n`.
    :returns: Ones and zeros, as float64 in the matrix's shape.
    :raises PatternError: If `n` is not from 0 to `m`.
    :raises TensorError: If the array has the wrong rank or holds no numbers.
    """
    return _mask(_matrix(mat), "2d_best", n, m, None, {"at_most": at_most}).astype(np.float64)


def check_mask_1d(mat: ArrayLike, n: int, m: int) -> bool:
    """Check the groups in each row.

    :param mat: A matrix.
    :param n: How many values are kept of every `m`.
    :param m: The size of a group.
    :returns: Whether every group has at most `n` non-zeros.
    :raises PatternError: If `n` is not from 0 to `m`.
    :raises TensorError: If the array has the wrong rank or holds no numbers.
    """
    return check_sparsity(_matrix(mat), CheckMethod.CHECK_1D, n, m)


def check_mask_2d(mat: ArrayLike, n: int, m: int) -> bool:
    """Check every `m` x `m` block.

    :param mat: A matrix.
    :param n: How many values are kept of every `m`.
    :param m: The size of a group.
    :returns: Whether each row and each column of every block has at most `n` non-zeros.
    :raises PatternError: If `n` is not from 0 to `m`.
    :raises TensorError: If the array has the wrong rank or holds no numbers.
    """
    return check_sparsity(_matrix(mat), CheckMethod.CHECK_2D, n, m)


def create_mask(
    tensor: ArrayLike, func_name: MaskAlgo | str = MaskAlgo.MASK_1D, n: int = 2, m: int = 4, *, axis: int | None = None
) -> NDArray[Any]:
    """Make an N:M mask for a tensor of 1 to 4 dimensions, or with `axis`, of any.

    :param tensor: The weight.
    :param func_name: A member of `MaskAlgo`, or its name.
    :param n: How many values are kept of every `m`.
    :param m: The size of a group.
    :param axis: The axis that groups run along; for a torch weight, pass 1. Paddle's default is the last axis, or axis
        2 of four.
    :returns: Ones and zeros, in the tensor's shape and dtype.
    :raises PatternError: If `n` is not from 0 to `m`.
    :raises TensorError: If the array has the wrong rank or holds no numbers.
    """
    array = _array(tensor)
    algorithm = _member(MaskAlgo, func_name).value.removeprefix("get_mask_")
    return _mask(array, algorithm, n, m, axis, None).astype(array.dtype)


def check_sparsity(
    tensor: ArrayLike,
    func_name: CheckMethod | str = CheckMethod.CHECK_1D,
    n: int = 2,
    m: int = 4,
    *,
    axis: int | None = None,
) -> bool:
    """Check a tensor for an N:M pattern.

    :param tensor: A weight or a mask.
    :param func_name: A member of `CheckMethod`, or its name.
    :param n: How many values are kept of every `m`.
    :param m: The size of a group.
    :param axis: As in `create_mask`.
    :returns: Whether its non-zeros fit the pattern.
    :raises PatternError: If `n` is not from 0 to `m`.
    :raises TensorError: If the array has the wrong rank or holds no numbers.
    """
    checker = _member(CheckMethod, func_name).value.removeprefix("check_mask_")
    pattern = _pattern(n, m)
    kept = _array(tensor) != 0
    arranged = kept if axis is not None else _flat(_paddle_order(kept, m))
    return not kept.any() if n == 0 else bool(tensors.check_sparsity(_tensor(arranged), pattern, checker, axis=axis))


def calculate_density(x: ArrayLike) -> float:
    """Measure how much of an array is not zero.

    :param x: The array.
    :returns: The fraction of non-zeros, from 0 to 1.
    :raises TensorError: If it is empty, or holds no numbers.
    """
    return tensors.calculate_density(_tensor(np.atleast_1d(_array(x) != 0)))


density = calculate_density


def _mask(array: NDArray[Any], algorithm: str, n: int, m: int, axis: int | None, options: Any) -> NDArray[np.bool_]:
    pattern = _pattern(n, m)
    ordered = array if axis is not None else _paddle_order(array, m)
    scores = _tensor(ordered if axis is not None else _flat(ordered))
    mask = tensors.create_mask(scores, pattern, algorithm, axis=axis, algorithm_options=options).numpy()
    mask = mask.reshape(ordered.shape) & (n > 0)
    return np.ascontiguousarray(mask.swapaxes(2, 3)) if axis is None and array.ndim == 4 else mask


def _pattern(n: Any, m: Any) -> NM:
    if not isinstance(n, Integral) or not isinstance(m, Integral) or not 0 <= int(n) <= int(m) or int(m) < 1:
        raise PatternError(f"n is the number kept of every m, a whole number from 0 to m; found n={n!r}, m={m!r}")
    return NM(int(n) or int(m), int(m))  # the callers see to n = 0


def _paddle_order(array: NDArray[Any], m: int) -> NDArray[Any]:
    """A view with the axis that Paddle groups along at the end."""
    if not 1 <= array.ndim <= 4:
        raise TensorError(f"Paddle's axes are defined for 1 to 4 dimensions, not {array.ndim}; pass axis")
    ordered = array.swapaxes(2, 3) if array.ndim == 4 else array
    if array.ndim > 2 and ordered.shape[-1] < m <= array.shape[1]:
        message = (
            f"Paddle groups a tensor of shape {array.shape} along axis 2, which is shorter than m={m}. "
            "If it is a convolution's weight with the input channels on axis 1, pass axis=1."
        )
        warnings.warn(message, stacklevel=3)
    return ordered


def _flat(array: NDArray[Any]) -> NDArray[Any]:
    return array.reshape(int(np.prod(array.shape[:-1])), array.shape[-1])


def _matrix(mat: ArrayLike) -> NDArray[Any]:
    array = _array(mat)
    if array.ndim not in (1, 2):
        raise TensorError(f"expected a matrix, not an array of shape {array.shape}; create_mask takes other ranks")
    return array


def _array(values: ArrayLike) -> NDArray[Any]:
    try:
        array = np.asarray(values)
    except (RuntimeError, TypeError, ValueError) as error:
        raise TensorError(f"expected an array of numbers: {error}") from error
    if array.dtype.kind not in "biufc":
        raise TensorError(f"expected an array of numbers, not of {array.dtype}")
    return array


def _tensor(array: NDArray[Any]) -> torch.Tensor:
    array = np.abs(array) if array.dtype.kind == "c" else array
    return torch.from_numpy(np.array(array, f"{array.dtype.kind}{min(array.itemsize, 8)}", order="C"))


def _member(kind: type[_Choice], name: object) -> _Choice:
    """A member, or its name as Paddle's `prune_model` spells it, such as "mask_1d"."""
    if isinstance(name, kind):
        return name
    if isinstance(name, str) and name.upper() in kind.__members__:
        return kind[name.upper()]
    raise ConfigError(f"expected a {kind.__name__}, not {name!r:.80}. {suggest(str(name).upper(), kind.__members__)}")
