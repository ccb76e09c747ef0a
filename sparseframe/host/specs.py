"""The records that plugins yield from their hooks."""

import functools
import json
import pkgutil
import re
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import attrs
from attrs.validators import deep_iterable, in_, instance_of, matches_re, optional

from sparseframe.errors import ConfigError, PluginError, describe
from sparseframe.host.records import build


@attrs.frozen(kw_only=True)
class Spec:
    """What every spec has.

    `target` is a callable, or "module:name" to import it on first use. `options` is an attrs class; its fields are
    checked and passed to the target as keyword arguments.
    """

    kind: ClassVar[str]
    name: str = attrs.field(validator=matches_re(r"[a-z0-9][a-z0-9_]*"))
    summary: str = attrs.field(validator=instance_of(str))
    target: Callable[..., Any] | str = attrs.field()
    options: type | None = attrs.field(default=None)

    @target.validator
    def _check_target(self, _: object, target: object) -> None:
        if not callable(target) and not (isinstance(target, str) and re.fullmatch(r"[\w.]+:[\w.]+", target)):
            raise PluginError(f'the target of "{self.name}" must be a callable or "module:name", not {target!r}')

    @options.validator
    def _check_options(self, _: object, options: Any) -> None:
        if options is not None and not attrs.has(options):
            raise PluginError(f'the options of "{self.name}" must be an attrs class, not {options!r}')

    def read_options(self, given: Mapping[str, Any] | None, path: str = "options") -> dict[str, Any]:
        """The target's keyword arguments: `given`, checked, with the defaults filled in."""
        if self.options is not None:
            return attrs.asdict(build(self.options, given or {}, path), recurse=False)
        if given:
            raise ConfigError(f'{path}: the {self.kind} "{self.name}" takes no options')
        return {}

    def plain_options(self, given: Mapping[str, Any] | None) -> dict[str, Any]:
        """`read_options` as a checkpoint holds them."""
        try:
            return dict(json.loads(json.dumps(self.read_options(given))))
        except TypeError as error:
            raise ConfigError(f"options: they are saved with the model, so they must be plain: {error}") from error

    def bind(self, given: Mapping[str, Any] | None = None, path: str = "options") -> Callable[..., Any]:
        """The target, imported if need be, with its options applied."""
        options = self.read_options(given, path)
        return functools.partial(self.load(), **options)

    def load(self) -> Any:
        """Return the target itself, which is imported if need be.

        :raises PluginError: If it cannot be imported.
        """
        try:
            target = pkgutil.resolve_name(self.target) if isinstance(self.target, str) else self.target
            if not callable(target):
                raise TypeError("it is not callable")
            return target
        except Exception as error:
            raise PluginError(f'the {self.kind} "{self.name}" cannot load {self.target}: {describe(error)}') from error


def _pattern_kinds(kinds: Any) -> tuple[str, ...]:
    return (kinds,) if isinstance(kinds, str) else tuple(kinds)


@attrs.frozen(kw_only=True)
class PatternSpec(Spec):
    """A spec that works for some kinds of pattern only: "n:m", "unstructured", "block".

    A convolution's weight is a matrix for each kernel position and group. The target is called for each of them, or,
    with `stacks`, once with a 3-D tensor of all.
    """

    patterns: tuple[str, ...] = attrs.field(
        default=("n:m",), converter=_pattern_kinds, validator=deep_iterable(instance_of(str))
    )
    stacks: bool = attrs.field(default=False, validator=instance_of(bool))


@attrs.frozen(kw_only=True)
class MaskAlgorithm(PatternSpec):
    """`target(scores, pattern)` returns a bool mask of the scores' shape, in which True is kept.

    The scores are a 2-D float tensor without NaN; higher is better, and groups run along the last axis. Every mask
    must pass the checker that is named by `checker`. An N:M above `largest_m` is refused before any work.

    With `magnitudes`, the host spares the two passes that make such scores. The target gets the values as they are, in
    any real dtype, and `absolute=True` if their absolute values are the scores. It raises `TensorError` at NaN.
    """

    kind: ClassVar[str] = "mask algorithm"
    checker: str = attrs.field(validator=instance_of(str))
    largest_m: int | None = attrs.field(default=None, validator=optional(instance_of(int)))
    magnitudes: bool = attrs.field(default=False, validator=instance_of(bool))


@attrs.frozen(kw_only=True)
class Checker(PatternSpec):
    """`target(kept, pattern)` returns None, or a sentence about the first violation.

    `kept` is a 2-D bool tensor that marks the non-zeros, with groups along the last axis.
    """

    kind: ClassVar[str] = "checker"


@attrs.frozen(kw_only=True)
class Pruner(Spec):
    """`target(weight, statistics, pattern, select)` returns `(weight, mask)`, both of shape (outputs, inputs).

    `select(scores, pattern)` is the mask algorithm. A convolution's inputs are its channels at each kernel position in
    turn. The given weight must not be changed: return it as it is, or a new tensor. The host applies the mask.

    `needs` says what `statistics` must hold: "nothing", "squares" or "hessian". By default the pruner gets whole
    `Statistics` when there is calibration data, and None when there is not. With `takes_name`, it also gets the keyword
    `name`: that of the layer, as in reports.

    `objective` is the default for that argument of `prune`. "model" suits a pruner that fits the weights which it
    keeps: it then gets a weight that has been refitted, and statistics that are weighted and centred.
    """

    kind: ClassVar[str] = "pruner"
    needs: str | None = attrs.field(default=None, validator=optional(in_(("nothing", "squares", "hessian"))))
    takes_name: bool = attrs.field(default=False, validator=instance_of(bool))
    objective: str = attrs.field(default="layer", validator=in_(("layer", "model")))


@attrs.frozen(kw_only=True)
class Scorer(Spec):
    """`target(weight, statistics, size)` returns a score for each head or neuron. `shrink` removes the lowest first.

    `weight` is that of the layer which reads them, as (outputs, inputs), and each has `size` inputs in a row. Its
    outputs are mixed so that all matter equally to the model. The `statistics` have a Hessian that can be inverted, in
    which each token counts by its effect on the model's output.
    """

    kind: ClassVar[str] = "scorer"


@attrs.frozen(kw_only=True)
class LayoutHandler(Spec):
    """`target()` returns a `sparseframe.Layout`, which packs a sparse weight and multiplies by it.

    With a `torch_layout`, such as "sparse_csr", that is a `TorchLayout`, and serves torch's tensors of that layout.
    """

    kind: ClassVar[str] = "layout"
    torch_layout: str | None = attrs.field(default=None, validator=optional(instance_of(str)))


@attrs.frozen(kw_only=True)
class ActivationStrategy(Spec):
    """`target()` returns a `sparseframe.InputRule`, which chooses the zeros in a layer's input.

    `patterns` are the kinds that it takes: "unstructured", a sparsity, and "n:m".
    """

    kind: ClassVar[str] = "activation sparsifier"
    patterns: tuple[str, ...] = attrs.field(
        default=("unstructured",), converter=_pattern_kinds, validator=deep_iterable(in_(("unstructured", "n:m")))
    )


@attrs.frozen(kw_only=True)
class QuantizationRewrite(Spec):
    """`target(bits)` returns a `sparseframe.Rewrite`. `bits` are the widths that it takes."""

    kind: ClassVar[str] = "quantization rewrite"
    bits: tuple[int, ...] = attrs.field(default=(8,), validator=deep_iterable(instance_of(int)))


@attrs.frozen(kw_only=True)
class StepKind(Spec):
    """A kind of pipeline step. `target` is an attrs subclass of `sparseframe.Step`, whose fields are the TOML keys."""

    kind: ClassVar[str] = "step"

    options: None = attrs.field(default=None, init=False)


@attrs.frozen(kw_only=True)
class Task(Spec):
    """What a model is for. `target()` returns a `sparseframe.Evaluator`, which reads data and scores outputs.

    `data.task` names one. Otherwise, of those that have a `priority` and fit the model, the highest is taken. The
    built-in ones have priorities from 0 to 10.
    """

    kind: ClassVar[str] = "task"

    priority: int | None = attrs.field(default=None, validator=optional(instance_of(int)))


@attrs.frozen(kw_only=True)
class LayerFormat(Spec):
    """A kind of compressed layer. `target` is a subclass of `sparseframe.CompressedLayer`.

    `compress(model, format=name, options=...)` passes the `options` to its `build`.
    """

    kind: ClassVar[str] = "layer format"
