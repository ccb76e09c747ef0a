"""Where a weight's inputs and outputs lie, and the matrices that it is seen as."""

from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from sparseframe.errors import TensorError


@attrs.frozen(kw_only=True)
class Axes:
    """Every other axis is a position, as in a convolution's kernel. `groups` divides the outputs."""

    inputs: int = 1
    outputs: int = 0
    groups: int = 1

    @classmethod
    def of(cls, shape: Sequence[int], inputs: int, outputs: int | None = None) -> "Axes":
        """Axes that may count from the end. The outputs default to the first axis that is not the inputs."""
        rank = len(shape)
        for axis in inputs, outputs or 0:
            if isinstance(axis, bool) or not hasattr(axis, "__index__") or not -rank <= axis < rank:
                raise TensorError(f"a tensor of shape {list(shape)} has no axis to group along at {axis!r}")
        inputs = int(inputs) % rank
        outputs = int(inputs == 0) if outputs is None else int(outputs) % rank
        if inputs == outputs:
            raise TensorError(f"axis {inputs} of a tensor of shape {list(shape)} cannot be both inputs and outputs")
        return cls(inputs=inputs, outputs=outputs)

    def from_matrix(self, matrix: Tensor, shape: Sequence[int]) -> Tensor:
        """The tensor of that shape, from its values in the order (outputs, positions, inputs)."""
        ordered = matrix.reshape(shape[self.outputs], *self._positions(shape), shape[self.inputs])
        return ordered.movedim((0, -1), (self.outputs, self.inputs))

    def stack(self, tensor: Tensor) -> Tensor:
        """(groups x positions, outputs of a group, inputs). No block reaches from one matrix into another."""
        outputs = tensor.shape[self.outputs] // self.groups
        inputs = tensor.shape[self.inputs]
        return torch.unflatten(self.ordered(tensor), 0, (self.groups, -1)).movedim(1, -2).reshape(-1, outputs, inputs)

    def from_stack(self, stack: Tensor, shape: Sequence[int]) -> Tensor:
        """The tensor of that shape whose `stack` this is."""
        return self.from_matrix(stack.unflatten(0, (self.groups, -1)).transpose(1, 2), shape)

    def ordered(self, tensor: Tensor) -> Tensor:
        """A view as (outputs, positions..., inputs)."""
        return tensor.movedim((self.outputs, self.inputs), (0, -1))

    def index(self, matrix: int, shape: Sequence[int]) -> str:
        """The index of the weight that gives one matrix of the stack, such as "[:, :, 0, 2]"."""
        sizes = (self.groups, *self._positions(shape))
        outputs = shape[self.outputs] // self.groups
        group, *position = map(int, torch.unravel_index(torch.tensor(matrix, device="cpu"), sizes))
        whole = {
            self.inputs: ":",
            self.outputs: f"{group * outputs}:{(group + 1) * outputs}" if self.groups > 1 else ":",
        }
        return f"[{', '.join(whole.get(axis) or str(position.pop(0)) for axis in range(len(shape)))}]"

    def _positions(self, shape: Sequence[int]) -> list[int]:
        return [size for axis, size in enumerate(shape) if axis not in (self.inputs, self.outputs)]
