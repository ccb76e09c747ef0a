"""What `sparseframe plugins` prints."""

from typing import Any

from sparseframe.host.registry import Registry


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
    return {"plugins": plugins, "clashes": clashes}


def render(found: dict[str, Any]) -> str:
    """A table of what `collect` found."""
    offers, absent = [], []
    for plugin in found["plugins"]:
        provider = f"{plugin['name']} ({plugin['source']})"
        offers += [(offer["kind"], offer["name"], provider, offer["summary"]) for offer in plugin["offers"]]
        if plugin["status"] != "loaded":
            absent.append((plugin["status"], "-", provider, plugin["error"] or ""))
    rows = [("KIND", "NAME", "PLUGIN", "SUMMARY"), *sorted(offers), *absent]
    widths = [max(len(row[k]) for row in rows) for k in range(4)]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
    for clash in found["clashes"]:
        lines.append(
            f'Clash: the {clash["kind"]} "{clash["name"]}" must be named as {" or ".join(clash["providers"])}.'
        )
    return "\n".join(lines)
