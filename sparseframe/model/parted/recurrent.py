"""torch's recurrent modules and cells on linear layers of their own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from sparseframe.errors import TensorError
from sparseframe.model import layer_types
from sparseframe.model.parted.base import Parted, Sources

State = Sequence[Tensor]


class _Recurrent(Parted):
    """The weight "weight_ih_l0" and its bias become the layer "ih_l0"."""

    @staticmethod
    def sources_of(module: Any) -> Sources:
        names = [name.removeprefix("weight_") for name in layer_types.built_in_weights(module)]
        weights: Sources = {f"weight_{name}": (f"{name}.weight",) for name in names}
        biases: Sources = {
            f"bias_{name}": (f"{name}.bias",) for name in names if module.bias and not name.startswith("hr")
        }
        return weights | biases

    def _step(self, from_input: Tensor, state: State, suffix: str) -> State:
        own: Any = self
        from_state = own._modules[f"hh{suffix}"](state[0])
        if isinstance(self, nn.LSTM | nn.LSTMCell):
            gates = from_input + from_state
            opening, forgetting, _, showing = gates.sigmoid().chunk(4, -1)
            cell = torch.addcmul(forgetting * state[1], opening, gates.chunk(4, -1)[2].tanh())
            hidden = showing * cell.tanh()
            return own._modules[f"hr{suffix}"](hidden) if f"hr{suffix}" in self._modules else hidden, cell
        if isinstance(self, nn.GRU | nn.GRUCell):
            size = self.hidden_size
            resetting, keeping = (from_input[:, : 2 * size] + from_state[:, : 2 * size]).sigmoid().chunk(2, -1)
            new = torch.addcmul(from_input[:, 2 * size :], resetting, from_state[:, 2 * size :]).tanh()
            return [torch.addcmul(new, keeping, state[0] - new)]
        return [(torch.relu if own.nonlinearity == "relu" else torch.tanh)(from_input + from_state)]

    def _state(self, hx: Any, like: Tensor, leading: tuple[int, ...], is_batched: bool) -> State:
        """Checked, and with an axis for the batch, which is the last of the `leading` ones."""
        own: Any = self
        sizes = [getattr(self, "proj_size", 0) or own.hidden_size, own.hidden_size]
        shapes = [(*leading, size) for size in sizes[: 1 + isinstance(self, nn.LSTM | nn.LSTMCell)]]
        if hx is None:
            return [like.new_zeros(shape) for shape in shapes]
        state = [each if is_batched else each.unsqueeze(-2) for each in ([hx] if isinstance(hx, Tensor) else hx)]
        if [tuple(each.shape) for each in state] != shapes:
            raise TensorError(f"the hidden state must be {shapes}, not {[tuple(each.shape) for each in state]}")
        return state


def _returned(state: State, is_batched: bool) -> Any:
    tensors = tuple(each if is_batched else each.squeeze(-2) for each in state)
    return tensors if len(tensors) > 1 else tensors[0]


class _Cell(_Recurrent):
    def forward(self, input: Tensor, hx: Any = None) -> Any:
        """As torch's own."""
        if input.dim() not in (1, 2):
            raise TensorError(f"a cell takes a vector or a batch of them, not the shape {list(input.shape)}")
        x = torch.atleast_2d(input)
        state = self._state(hx, x, (len(x),), input.dim() == 2)
        return _returned(self._step(self.get_submodule("ih")(x), state, ""), input.dim() == 2)


class _Sequences(_Recurrent):
    def forward(self, input: Any, hx: Any = None) -> Any:
        """As torch's own. A layer's inputs go through its matmul all at once, and its state step by step."""
        own: Any = self
        is_packed = isinstance(input, PackedSequence)
        is_batched = is_packed or input.dim() == 3
        if is_packed:
            x, counts = input.data, input.batch_sizes.tolist()
        elif input.dim() in (2, 3) and input.shape[int(is_batched and own.batch_first)]:
            steps = input[:, None] if not is_batched else input.transpose(0, 1) if own.batch_first else input
            x, counts = steps.flatten(0, 1), [steps.shape[1]] * len(steps)
        else:
            raise TensorError(f"it takes a sequence of vectors or a batch of them, not the shape {list(input.shape)}")
        ways = ("", "_reverse")[: 1 + own.bidirectional]
        first = self._state(hx, x, (own.num_layers * len(ways), counts[0]), is_batched)
        if is_packed and input.sorted_indices is not None:
            first = [each.index_select(1, input.sorted_indices) for each in first]

        ends: list[State] = []
        for layer in range(own.num_layers):
            x = nn.functional.dropout(x, own.dropout, self.training) if layer else x
            outputs = []
            for way in ways:
                output, end = self._run(x, counts, [each[len(ends)] for each in first], f"_l{layer}{way}")
                outputs.append(output)
                ends.append(end)
            x = torch.cat(outputs, 1)
        last = [torch.stack(each) for each in zip(*ends, strict=True)]

        if is_packed:
            order = input.unsorted_indices
            last = last if order is None else [each.index_select(1, order) for each in last]
            return PackedSequence(x, *input[1:]), _returned(last, True)
        x = x.unflatten(0, (len(counts), counts[0]))
        return x[:, 0] if not is_batched else x.transpose(0, 1) if own.batch_first else x, _returned(last, is_batched)

    def _run(self, x: Tensor, counts: list[int], state: State, suffix: str) -> tuple[Tensor, State]:
        """The first `counts` sequences take part in each step."""
        order = -1 if suffix.endswith("reverse") else 1
        outputs = []
        for from_input in self.get_submodule(f"ih{suffix}")(x).split(counts)[::order]:
            count = len(from_input)
            if count == counts[0]:
                state = new = self._step(from_input, state, suffix)
            else:
                new = self._step(from_input, [each[:count] for each in state], suffix)
                state = [torch.cat([own, old[count:]]) for own, old in zip(new, state, strict=True)]
            outputs.append(new[0])
        return torch.cat(outputs[::order]), state

    def _forget_weights(self) -> None:
        vars(self).update(_flat_weights=[], _flat_weight_refs=[])

    def flatten_parameters(self) -> None:
        """There is nothing to do."""

    _init_flat_weights = _update_flat_weights = flatten_parameters


class PartedRNN(_Sequences, nn.RNN):
    pass


class PartedLSTM(_Sequences, nn.LSTM):
    pass


class PartedGRU(_Sequences, nn.GRU):
    pass


class PartedRNNCell(_Cell, nn.RNNCell):
    pass


class PartedLSTMCell(_Cell, nn.LSTMCell):
    pass


class PartedGRUCell(_Cell, nn.GRUCell):
    pass
