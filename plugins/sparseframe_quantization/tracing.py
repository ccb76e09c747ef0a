"""Makes a graph of an ordinary model, and copies graphs, with all of their state and without copying a tensor."""

import copy
import inspect
import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor, fx, nn

from sparseframe_quantization.layers import EMBEDDINGS
from sparseframe_quantization.torch_private import forward_hooks, module_state


def trace(model: nn.Module) -> fx.GraphModule | str:
    """Trace a shallow copy of the model in eval mode. Returns the graph, or the reason why there is none."""
    if isinstance(model, EMBEDDINGS):
        return "it is a single layer"
    try:
        with warnings.catch_warnings(action="ignore"):
            root = _shallow_copy(model, model).eval()
            graph = _Tracer().trace(root)
            # A proxy is never None, so a trace silently takes one branch of `if x is None`.
            for name, parameter in inspect.signature(model.forward).parameters.items():
                if parameter.default is None and not _is_the_same_without(name, graph, model):
                    return f"its forward takes another way when {name} is None"
    except Exception as error:  # the model's own code fails on proxies in countless ways
        return f"{type(error).__name__}: {str(error).partition(chr(10))[0][:100]}"
    _gather_constants(graph, root)
    traced = fx.GraphModule(root, graph, type(model).__name__)
    vars(traced).update(module_state(root))  # a new graph holds only what it uses, but needs all to be saved and loaded
    return traced


def copy_graph(graph: fx.GraphModule) -> fx.GraphModule:
    """Make a shallow copy that also has the state and the attributes which the graph does not use."""
    state, new = _shallow_copy((module_state(graph), graph), graph)
    missing = {name: value for name, value in vars(graph).items() if name not in vars(new) and not callable(value)}
    vars(new).update(missing | state)
    return new  # type: ignore[no-any-return]


def calls_a_lookup(module: nn.Module) -> bool:
    """Say whether the module's own forward names a lookup function, for a report on what no trace shows."""
    names = getattr(getattr(inspect.unwrap(module.forward), "__code__", None), "co_names", ())
    is_known = (type(module).forward.__module__ or "").startswith(("torch.", "sparseframe"))
    return not is_known and any(name in names and not hasattr(module, name) for name in ("embedding_bag", "embedding"))


def may_lend_tensors(module: nn.Module) -> bool:
    """Say whether the module's tensors may be there for other code to use, as those of nn.Linear are not."""
    is_known = type(module).__module__.startswith(("torch.nn.", "sparseframe")) and type(module) is not nn.Module
    return not is_known or isinstance(module, nn.ParameterList | nn.ParameterDict)


class _Tracer(fx.Tracer):
    """The arguments in `given` have those values, in place of proxies."""

    proxy_buffer_attributes = True

    def __init__(self, given: Mapping[str, Any] | None = None) -> None:
        super().__init__()
        self._given = given or {}

    def create_proxy(self, kind: str, target: Any, *args: Any, **kwargs: Any) -> Any:
        proxy = super().create_proxy(kind, target, *args, **kwargs)
        return self._given.get(target, proxy) if kind == "placeholder" else proxy

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        """Only code that may pass a table to a function is traced, so the rest need not be traceable."""
        has_hooks = bool(forward_hooks(module))
        return has_hooks or isinstance(module, EMBEDDINGS) or not any(map(_may_look_up, module.modules()))


def _may_look_up(module: nn.Module) -> bool:
    own = *module.parameters(recurse=False), *module.buffers(recurse=False)
    has_a_matrix = may_lend_tensors(module) and any(tensor.dim() == 2 for tensor in own)
    return has_a_matrix or isinstance(module, EMBEDDINGS) or calls_a_lookup(module)


def _is_the_same_without(name: str, graph: fx.Graph, model: nn.Module) -> bool:
    def steps(graph: fx.Graph) -> str:
        numbers = {n: None if (n.op, n.target) == ("placeholder", name) else [k] for k, n in enumerate(graph.nodes)}
        return repr([(n.op, n.target, fx.map_arg((n.args, n.kwargs), numbers.get)) for n in graph.nodes])

    return steps(graph) == steps(_Tracer({name: None}).trace(_shallow_copy(model, model).eval()))


def _gather_constants(graph: fx.Graph, root: nn.Module) -> None:
    """Make the graph's constants non-persistent, since the model's own state does not have them."""
    constants = nn.Module()
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(vars(root).get(node.target), Tensor):
            constants.register_buffer(node.target, vars(root)[node.target], persistent=False)
            root._constants = constants
            node.target = f"_constants.{node.target}"


def _shallow_copy(thing: Any, model: nn.Module) -> Any:
    """Copy `thing`, but share the parameters, buffers and forward hooks of `model`."""
    hooks = [hook for module in model.modules() for hook in forward_hooks(module)]
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch's own, about its pytrees
        return copy.deepcopy(thing, {id(each): each for each in (*model.parameters(), *model.buffers(), *hooks)})
