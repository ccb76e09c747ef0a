"""Makes a graph of an ordinary model, and copies graphs, with all of their state and without copying a tensor."""

import copy
import inspect
import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor, fx, nn

from sparseframe_quantization.layers import EMBEDDINGS

_STATE = "_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"
_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs"


def traced(model: nn.Module) -> fx.GraphModule | str:
    """A graph of a copy of the model in eval mode, or why there is none."""
    if isinstance(model, EMBEDDINGS):
        return "it is a single layer"
    try:
        with warnings.catch_warnings(action="ignore"):
            graph = _Tracer().trace(twin := _copy(model, _shared(model)).eval())
            # A symbol is never None, so a trace takes one branch of `if x is None` without a word.
            for name, parameter in inspect.signature(model.forward).parameters.items():
                if parameter.default is None and not _is_the_same_without(name, graph, _copy(model, _shared(model))):
                    return f"its forward takes another way when {name} is None"
    except Exception as error:  # the model's own code fails on symbols in countless ways
        return f"{type(error).__name__}: {str(error).partition(chr(10))[0][:100]}"
    _gather_constants(graph, twin)
    return _with_state(fx.GraphModule(twin, graph, type(model).__name__), twin)


def copied(graph: fx.GraphModule) -> fx.GraphModule:
    memo, holder = _shared(graph), nn.Module()
    vars(holder).update({name: _copy(vars(graph)[name], memo) for name in (*_STATE, *_HOOKS)})
    new = _with_state(_copy(graph, memo), holder)
    vars(new).update(
        {name: value for name, value in vars(graph).items() if name not in vars(new) and not callable(value)}
    )
    return new


def calls_a_lookup(module: nn.Module) -> bool:
    """Whether the module's own forward names one of the functions, for a report on what no trace shows."""
    names = getattr(getattr(inspect.unwrap(module.forward), "__code__", None), "co_names", ())
    is_ours = type(module).forward.__module__ and type(module).forward.__module__.startswith(("torch.", "sparseframe"))
    return not is_ours and any(name in names and not hasattr(module, name) for name in ("embedding_bag", "embedding"))


def is_a_holder(module: nn.Module) -> bool:
    """Whether the module's tensors may be there for other code to use, as those of nn.Linear are not."""
    is_known = type(module).__module__.startswith(("torch.nn.", "sparseframe")) and type(module) is not nn.Module
    return not is_known or isinstance(module, nn.ParameterList | nn.ParameterDict)


class _Tracer(fx.Tracer):
    """The arguments in `given` have those values, in place of symbols."""

    proxy_buffer_attributes = True

    def __init__(self, given: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self._given = given or {}

    def create_proxy(self, kind: str, target: Any, *args: Any, **kwargs: Any) -> Any:
        proxy = super().create_proxy(kind, target, *args, **kwargs)
        return self._given.get(target, proxy) if kind == "placeholder" else proxy

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        """Only code that may hand a table to a function is traced, so the rest need not be traceable."""
        has_hooks = module._forward_hooks or module._forward_pre_hooks
        return bool(has_hooks) or isinstance(module, EMBEDDINGS) or not any(map(_may_look_up, module.modules()))


def _may_look_up(module: nn.Module) -> bool:
    own = *module.parameters(recurse=False), *module.buffers(recurse=False)
    has_a_matrix = is_a_holder(module) and any(tensor.dim() == 2 for tensor in own)
    return has_a_matrix or isinstance(module, EMBEDDINGS) or calls_a_lookup(module)


def _is_the_same_without(name: str, graph: fx.Graph, twin: nn.Module) -> bool:
    def steps(graph: fx.Graph) -> str:
        numbers = {n: None if (n.op, n.target) == ("placeholder", name) else [k] for k, n in enumerate(graph.nodes)}
        return repr([(n.op, n.target, fx.map_arg((n.args, n.kwargs), numbers.get)) for n in graph.nodes])

    return steps(graph) == steps(_Tracer({name: None}).trace(twin.eval()))


def _gather_constants(graph: fx.Graph, twin: nn.Module) -> None:
    """A graph would add them to its state, which the model's own does not have."""
    constants = nn.Module()
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(tensor := vars(twin).get(node.target), Tensor):
            constants.register_buffer(node.target, tensor, persistent=False)
            node.target, twin._constants = f"_constants.{node.target}", constants


def _with_state(graph: fx.GraphModule, source: nn.Module) -> fx.GraphModule:
    """A new graph holds only what it uses. It needs all, under the same keys, to be saved and loaded."""
    for name in *_STATE, *_HOOKS:
        vars(graph)[name] = vars(source)[name]
    return graph


def _shared(model: nn.Module) -> dict[int, Any]:
    """The memo with which deepcopy shares the tensors and the hooks."""
    hooks = [hook for module in model.modules() for name in _HOOKS[:2] for hook in vars(module)[name].values()]
    return {id(each): each for each in (*model.parameters(), *model.buffers(), *hooks)}


def _copy(thing: Any, memo: dict[int, Any]) -> Any:
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch's own, about its pytrees
        return copy.deepcopy(thing, memo)
