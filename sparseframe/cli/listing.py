"""What `sparseframe plugins` prints."""

import inspect
import json
import textwrap
from typing import Any

import attrs

from sparseframe.errors import PluginError, suggest
from sparseframe.host.hookspecs import PLUGIN_API_VERSION
from sparseframe.host.registry import Registry
from sparseframe.host.specs import Spec, StepKind
from sparseframe.host.text import columns


def collect(registry: Registry) -> dict[str, Any]:
    """The registry as plain data."""
    plugins = [
        {
            "name": plugin.name,
            "source": plugin.source,
            "status": plugin.status,
            "error": plugin.error,
            "offers": [{"kind": spec.kind, "name": spec.name, "summary": spec.summary} for spec in plugin.specs],
        }
        for plugin in registry.plugins.values()
    ]
    clashes = [{"kind": kind.kind, "name": name, "providers": fulls} for kind, name, fulls in registry.clashes()]
    return {"api_version": PLUGIN_API_VERSION, "plugins": plugins, "clashes": clashes}


def render(found: dict[str, Any]) -> str:
    """A table of what `collect` found."""
    offers = []
    absent = []
    for plugin in found["plugins"]:
        provider = f"{plugin['name']} ({plugin['source']})"
        offers += [(offer["kind"], offer["name"], provider, offer["summary"]) for offer in plugin["offers"]]
        if plugin["status"] != "loaded":
            absent.append((plugin["status"], "-", provider, plugin["error"] or ""))
    rows = [("KIND", "NAME", "PLUGIN", "SUMMARY"), *sorted(offers), *absent]
    lines = columns(rows)
    for clash in found["clashes"]:
        lines.append(
            f'Clash: the {clash["kind"]} "{clash["name"]}" must be named as {" or ".join(clash["providers"])}.'
        )
    lines.append(f"The plugin API has version {found['api_version']}. `sparseframe plugins NAME` shows options.")
    return "\n".join(lines)


def specs_called(registry: Registry, name: str) -> list[dict[str, Any]]:
    """As plain data, the specs of any kind that have this name or "plugin:name", and those of a plugin of this name."""
    offers = [(plugin.name, spec) for plugin in registry.plugins.values() for spec in plugin.specs]
    if found := [_plain(own, spec) for own, spec in offers if name in (own, spec.name, f"{own}:{spec.name}")]:
        return found
    if plugin := registry.plugins.get(name):
        raise PluginError(f'the plugin "{name}" is {plugin.status}' + (f": {plugin.error}" if plugin.error else ""))
    names = [*(spec.name for _, spec in offers), *registry.plugins]
    raise PluginError(f'no plugin or spec is called "{name}". {suggest(name, names)}')


def render_specs(specs: list[dict[str, Any]]) -> str:
    """A paragraph for each of `specs_called`."""
    paragraphs = []
    for spec in specs:
        lines = [spec["summary"], *(f"{key}: {json.dumps(value)}" for key, value in spec["properties"].items())]
        if spec["options"]:
            rows = [
                (own["name"], own["type"], "required" if own["required"] else json.dumps(own["default"]))
                for own in spec["options"]
            ]
            lines += ["", *columns([("OPTION", "TYPE", "DEFAULT"), *rows]), *spec["options_help"].splitlines()]
        else:
            lines.append("It takes no options.")
        paragraphs.append(f"{spec['kind']} {spec['plugin']}:{spec['name']}\n" + textwrap.indent("\n".join(lines), "  "))
    return "\n\n".join(paragraphs)


def _plain(plugin: str, spec: Spec) -> dict[str, Any]:
    common = attrs.fields_dict(Spec)
    options = spec.load() if isinstance(spec, StepKind) else spec.options
    found = {
        "kind": spec.kind,
        "plugin": plugin,
        "name": spec.name,
        "summary": spec.summary,
        "properties": attrs.asdict(spec, filter=lambda field, value: field.name not in common and bool(value)),
        "options": [_option(field) for field in attrs.fields(options) if field.init] if options else [],
        "options_help": inspect.cleandoc(options.__doc__ or "") if options else "",
    }
    return dict(json.loads(json.dumps(found, default=repr)))


def _option(field: Any) -> dict[str, Any]:
    default = field.default
    kind = field.type or "Any"
    if hasattr(default, "factory"):
        default = "computed from the others" if default.takes_self else default.factory()
    return {
        "name": field.alias,
        "type": kind if isinstance(kind, str) else inspect.formatannotation(kind),
        "required": default is attrs.NOTHING,
        "default": None if default is attrs.NOTHING else default,
    }
