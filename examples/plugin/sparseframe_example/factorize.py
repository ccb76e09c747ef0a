"""A pipeline step. Its fields are its keys in TOML."""

import attrs
from attrs.validators import gt, lt
from torch import nn

import sparseframe as sf


@attrs.frozen(kw_only=True)
class Factorize(sf.Step):
    """Each layer that `include` matches keeps the fraction `keep` of its values, as two thin matrices."""

    kind = "factorize"
    replaces_layers = True

    keep: float = attrs.field(default=0.5, validator=[gt(0), lt(1)])
    include: list[str] | None = None

    def check_model(self, model: nn.Module) -> None:
        if not any(isinstance(module, nn.Linear) for module in model.modules()):
            raise sf.ConfigError("the model has no nn.Linear to factorize")

    def apply(self, model: nn.Module, context: sf.StepContext) -> sf.Report:
        options = {"keep": self.keep}
        return sf.compress(model, format="low_rank", options=options, include=self.include, progress=context.progress)
