"""Reads the manifests of format versions 1 to 4, which have a table for each kind of weight, as the present one."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, cast

import attrs

from sparseframe.checkpoint.manifest import ENTRIES
from sparseframe.errors import CheckpointError, some
from sparseframe.host.records import build
from sparseframe.layers import encoding


@attrs.frozen(kw_only=True)
class _Sparse:
    """`shape` is (outputs, inputs). A weight of a higher rank has a `full_shape`."""

    shape: tuple[int, int]
    transposed: bool
    encoding: encoding.Encoding
    layout: str | None
    full_shape: tuple[int, ...] | None = None


@attrs.frozen(kw_only=True)
class _Tables:
    sparse: dict[str, _Sparse]
    columns: list[str] = attrs.Factory(list)
    quantized: dict[str, dict[str, Any]] = attrs.Factory(dict)
    narrow: dict[str, dict[str, Any]] = attrs.Factory(dict)


def upgraded(content: Mapping[str, Any], shapes: Mapping[str, Sequence[int]]) -> dict[str, Any]:
    """The content of a manifest in today's form, still unchecked. `shapes` are those of the file's tensors."""
    if content["version"] >= 5:
        return dict(content)
    fields = attrs.fields_dict(_Tables)
    tables = build(_Tables, {key: value for key, value in content.items() if key in fields})
    keys = Counter([*tables.sparse, *tables.quantized, *tables.narrow])
    if twice := [key for key, count in keys.items() if count > 1]:
        raise CheckpointError(f"{some(twice)} is stored twice")
    weights = {key: _sparse(weight) for key, weight in tables.sparse.items()}
    weights |= {key: _row("core:quantized", dict(fields)) for key, fields in tables.quantized.items()}
    weights |= {key: _low_precision(dict(fields)) for key, fields in tables.narrow.items()}
    for key in tables.columns:
        whole = {"shape": shapes.get(key), "tensors": [encoding.WHOLE], "transposed": False, "encoding": None}
        weights[key] = weights.get(key, _row("", whole)) | {"format": "core:columns"}
    others = {key: value for key, value in content.items() if key not in fields}
    return with_upgraded_roles(others) | {"weights": weights}


def with_upgraded_roles(content: Mapping[str, Any]) -> dict[str, Any]:
    """It serves an export's record too."""
    roles = content.get("roles")
    if not isinstance(roles, dict) or not all(isinstance(role, dict) for role in roles.values()):
        return dict(content)
    renamed = {key: {"skipped" if k == "spared" else k: v for k, v in role.items()} for key, role in roles.items()}
    return {**content, "roles": renamed}


def _row(format: str, fields: dict[str, Any]) -> dict[str, Any]:
    return {
        "format": format,
        "shape": fields.pop("shape", None),
        "tensors": fields.pop("tensors", None),
        "settings": fields,
    }


def _sparse(weight: _Sparse) -> dict[str, Any]:
    shape = weight.full_shape or weight.shape[:: -1 if weight.transposed else 1]
    settings = encoding.Settings(transposed=weight.transposed, encoding=weight.encoding)
    if settings.matrix_shape(shape) != weight.shape:
        raise CheckpointError(f"full_shape {list(shape)} does not go with the other fields")
    fields = attrs.asdict(settings) | {"shape": shape, "tensors": encoding.PARTS[weight.encoding]}
    return _row(ENTRIES, fields) if weight.layout is None else _row("core:sparse", fields | {"layout": weight.layout})


def _low_precision(fields: dict[str, Any]) -> dict[str, Any]:
    if fields.get("transposed") and isinstance(fields.get("shape"), list):
        fields["shape"] = fields["shape"][::-1]
    parts = encoding.PARTS.get(cast(Any, str(fields.get("encoding"))), ("values",))
    return _row("core:low_precision", fields | {"tensors": (*parts, "scales")})
