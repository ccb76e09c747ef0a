"""Builds attrs classes from TOML tables, JSON objects and keyword arguments, strictly.

Nothing is coerced: "false" is not a bool and 2.7 is not an int. Every error names the key's whole path.
"""

import types
import typing
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

import attrs

from sparseframe.errors import ConfigError, SparseframeError, located, suggest

_Record = TypeVar("_Record")
_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "a string"}

READ = "sparseframe.read"
"""The key, in a field's metadata, of a function that reads and checks its value in place of the type's rule."""


def build(cls: type[_Record], table: object, path: str = "") -> _Record:
    """An instance of the attrs class `cls` from a mapping of its fields. `path` is where that mapping stands."""
    if not isinstance(table, Mapping):
        raise _mismatch(path, "a table", table)
    fields = {field.alias: field for field in attrs.fields(attrs.resolve_types(cls)) if field.init}  # type: ignore[type-var, arg-type]
    for key in table:
        if key not in fields:
            raise ConfigError(f"{_join(path, key)}: unknown key. {suggest(str(key), fields)}")
    values = {}
    for key, field in fields.items():
        if key not in table:
            if field.default is attrs.NOTHING:
                raise ConfigError(f"{_join(path, key)}: this key is required")
        elif READ in field.metadata:
            with located(_join(path, key)):
                values[key] = field.metadata[READ](table[key])
        else:
            values[key] = _convert(field.type, table[key], _join(path, key))
    try:
        return cls(**values)
    except (SparseframeError, TypeError, ValueError) as error:  # attrs' validators raise the last two
        kind = type(error) if isinstance(error, SparseframeError) else ConfigError
        raise kind(f"{path}: {error.args[0]}" if path else error.args[0]) from error


def read_switch(value: object, name: str) -> bool:
    """An argument that turns something on or off. A function or a word would be true, whatever was meant by it."""
    if callable(value) or isinstance(value, Collection):
        raise _mismatch(name, "True or False", value)
    return bool(value)


def _convert(kind: Any, value: object, path: str) -> Any:
    origin = typing.get_origin(kind) or kind
    parts = typing.get_args(kind)
    if kind is Any or kind is None:
        return value
    if origin in (typing.Union, types.UnionType):
        return _convert_union(parts, value, path)
    if origin is typing.Literal:
        if not any(value == part and type(value) is type(part) for part in parts):
            raise ConfigError(f"{path}: {value!r} is not allowed. {suggest(str(value), map(str, parts))}")
        return value
    if attrs.has(kind):
        return value if isinstance(value, kind) else build(kind, value, path)
    if origin in (list, tuple, Sequence):
        return _convert_items(list if origin is list else tuple, parts, value, path)
    if origin in (dict, Mapping):
        if not isinstance(value, Mapping):
            raise _mismatch(path, "a table", value)
        return {key: _convert(parts[1] if parts else Any, item, _join(path, key)) for key, item in value.items()}
    if type(value) is int and not -(2**63) <= value < 2**63:
        raise ConfigError(f"{path}: the number is too large")
    if kind is float and type(value) is int:
        return float(value)
    if not isinstance(value, origin) or (isinstance(value, bool) and kind is int):
        raise _mismatch(path, _WORDS.get(kind, getattr(kind, "__name__", str(kind))), value)
    return value


def _convert_union(kinds: tuple[Any, ...], value: object, path: str) -> Any:
    if value is None and types.NoneType in kinds:
        return None
    errors = []
    for kind in kinds:
        try:
            return _convert(kind, value, path)
        except ConfigError as error:
            errors.append(error)
    raise errors[0]


def _convert_items(container: type, kinds: tuple[Any, ...], value: object, path: str) -> Any:
    if not isinstance(value, list | tuple):
        raise _mismatch(path, "a list", value)
    if len(kinds) < 2 or kinds[1] is Ellipsis:
        kinds = (kinds[0] if kinds else Any,) * len(value)
    if len(kinds) != len(value):
        raise _mismatch(path, f"a list of {len(kinds)}", value)
    return container(_convert(kind, value[k], f"{path}[{k}]") for k, kind in enumerate(kinds))


def _join(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def _mismatch(path: str, expected: str, value: object) -> ConfigError:
    return ConfigError(f"{path or 'the top level'}: expected {expected}, found {value!r:.80}")
