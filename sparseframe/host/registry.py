"""Finds plugins through their entry points and looks their specs up by name."""

import functools
import inspect
import os
import warnings
from collections.abc import Collection, Iterator
from importlib.metadata import EntryPoint, entry_points
from typing import TypeVar

import attrs
import pluggy

from sparseframe.errors import ConfigError, PluginError, PluginWarning, describe, suggest
from sparseframe.host import hookspecs
from sparseframe.host.specs import Spec

_Spec = TypeVar("_Spec", bound=Spec)


@attrs.frozen(kw_only=True)
class Plugin:
    """One plugin: all of its specs if `status` is "loaded", and none if it is "broken" or "disabled"."""

    name: str
    source: str
    status: str = "loaded"
    specs: tuple[Spec, ...] = ()
    error: str | None = None


class Registry:
    """The plugins that are known, and their specs. A new registry is empty."""

    def __init__(self) -> None:
        self.plugins: dict[str, Plugin] = {}

    @classmethod
    def from_entry_points(cls, *, disable: Collection[str] = (), strict: bool = False) -> "Registry":
        """Load the installed plugins. A broken one gives a `PluginWarning`, and is left out whole.

        :param disable: The names of plugins to leave out.
        :param strict: Whether a broken plugin is an error.
        :returns: A new registry.
        :raises PluginError: If a plugin is broken, with `strict`.
        """
        registry = cls()
        for point in sorted(entry_points(group=hookspecs.PROJECT), key=_precedence):
            name = f"{_distribution(point)}.{point.name}" if point.name in registry.plugins else point.name
            plugin = Plugin(name=name, source=f"{_distribution(point)} {point.dist.version if point.dist else ''}")
            registry.plugins[name] = (
                attrs.evolve(plugin, status="disabled") if name in disable else _load(plugin, point)
            )
            if error := registry.plugins[name].error:
                message = f'the plugin "{name}" ({plugin.source}) is broken: {error}'
                if strict:
                    raise PluginError(message)
                warnings.warn(message, PluginWarning, stacklevel=2)
        for name in sorted(set(disable) - set(registry.plugins)):
            message = f'cannot disable "{name}": there is no such plugin. {suggest(name, registry.plugins)}'
            warnings.warn(message, PluginWarning, stacklevel=2)
        return registry

    def register(self, plugin: object, name: str) -> None:
        """Add a plugin without installing it.

        :param plugin: A module or object that has hooks.
        :param name: The name to list it under.
        :raises PluginError: If it is broken, or the name is taken.
        """
        if name in self.plugins:
            raise PluginError(f'a plugin named "{name}" is already registered')
        try:
            self.plugins[name] = Plugin(name=name, source="registered in Python", specs=_collect(plugin))
        except Exception as error:
            raise PluginError(f'the plugin "{name}" is broken: {describe(error)}') from error

    def offers(self, kind: type[_Spec]) -> dict[str, _Spec]:
        """List the specs of one kind.

        :param kind: A class of spec, such as `Pruner`.
        :returns: Each spec by its full name, "plugin:name".
        """
        return {f"{p.name}:{s.name}": s for p in self.plugins.values() for s in p.specs if isinstance(s, kind)}

    def full_name(self, kind: type[Spec], name: str) -> str:
        """Find out which plugin a name belongs to.

        :param kind: A class of spec.
        :param name: A spec's name, with or without "plugin:" in front.
        :returns: The full name, "plugin:name".
        :raises PluginError: If the name is unknown, or two plugins offer it.
        """
        offers = self.offers(kind)
        found = [full for full, spec in offers.items() if name in (full, spec.name)]
        if len(found) == 1:
            return found[0]
        if found:
            providers = " and ".join(f'"{full}" ({self.plugins[full.rpartition(":")[0]].source})' for full in found)
            raise PluginError(
                f'the {kind.kind} "{name}" is offered as {providers}. '
                "Use one of those names, or name a plugin in SPARSEFRAME_DISABLE_PLUGINS."
            )
        raise PluginError(f'no {kind.kind} "{name}". {advice(kind, str(name), self)}')

    def get(self, kind: type[_Spec], name: str) -> _Spec:
        """Look a spec up.

        :param kind: A class of spec.
        :param name: A spec's name, with or without "plugin:" in front.
        :returns: The spec.
        :raises PluginError: If the name is unknown, or two plugins offer it.
        """
        return self.offers(kind)[self.full_name(kind, name)]

    def clashes(self) -> Iterator[tuple[type[Spec], str, list[str]]]:
        """Yield the kind, the name and the full names for each name that several plugins offer."""
        for kind in hookspecs.YIELDS.values():
            by_name: dict[str, list[str]] = {}
            for full, spec in self.offers(kind).items():
                by_name.setdefault(spec.name, []).append(full)
            yield from ((kind, name, fulls) for name, fulls in by_name.items() if len(fulls) > 1)


@functools.cache
def default_registry() -> Registry:
    """Load the installed plugins, once.

    :returns: The registry that all functions use, without the plugins that `SPARSEFRAME_DISABLE_PLUGINS` lists,
        separated by commas.
    :raises PluginError: If a plugin is broken and `SPARSEFRAME_STRICT_PLUGINS` is 1.
    """
    return Registry.from_entry_points(
        disable=os.environ.get("SPARSEFRAME_DISABLE_PLUGINS", "").replace(",", " ").split(),
        strict=os.environ.get("SPARSEFRAME_STRICT_PLUGINS") == "1",
    )


def configured(kind: type[_Spec], name: str) -> _Spec:
    """The spec that a key of a pipeline file names. An unknown name is the file's mistake, and so a `ConfigError`."""
    registry = default_registry()
    if not any(name in (full, spec.name) for full, spec in registry.offers(kind).items()):
        raise ConfigError(f'there is no {kind.kind} "{name}". {advice(kind, name, registry)}')
    return registry.get(kind, name)


def advice(kind: type[Spec], name: str, registry: Registry) -> str:
    """What to tell a user who has asked for an unknown name."""
    offers = registry.offers(kind)
    provider = name.rpartition(":")[0]
    if provider and provider not in registry.plugins:
        return f'The plugin "{provider}" is not installed.'
    absent = [f' The plugin "{p.name}" is {p.status}.' for p in registry.plugins.values() if p.status != "loaded"]
    return suggest(name, offers if provider else (spec.name for spec in offers.values())) + "".join(absent)


def _distribution(point: EntryPoint) -> str:
    return point.dist.name if point.dist else "unknown"


def _precedence(point: EntryPoint) -> tuple[bool, str, str]:
    # Checkpoints record full names, so the built-in plugins keep theirs whatever else is installed.
    return _distribution(point) != hookspecs.PROJECT, _distribution(point), point.name


def _load(plugin: Plugin, point: EntryPoint) -> Plugin:
    try:
        return attrs.evolve(plugin, specs=_collect(point.load()))
    except (Exception, SystemExit) as error:
        return attrs.evolve(plugin, status="broken", error=describe(error))


def _collect(plugin: object) -> tuple[Spec, ...]:
    """All of a plugin's specs. A manager of its own means that nothing of a broken plugin stays behind."""
    needed = getattr(plugin, "SPARSEFRAME_PLUGIN_API", 1)
    ours = hookspecs.PLUGIN_API_VERSION
    if type(needed) is not int or needed < 1:
        raise PluginError(f"SPARSEFRAME_PLUGIN_API must be a whole number from 1, not {needed!r:.40}")
    if needed > ours:
        raise PluginError(f"it needs version {needed} of the plugin API, and this sparseframe has {ours}: upgrade it")
    manager = pluggy.PluginManager(hookspecs.PROJECT)
    manager.add_hookspecs(hookspecs)
    manager.register(plugin)
    specs: dict[tuple[str, str], Spec] = {}
    for hook in manager.get_hookcallers(plugin) or ():
        for spec in _call(hook):
            if (spec.kind, spec.name) in specs:
                raise PluginError(f'it offers the {spec.kind} "{spec.name}" twice')
            specs[spec.kind, spec.name] = spec
    if not specs:
        raise PluginError("it offers nothing; mark its hooks with @sparseframe.hookimpl")
    return tuple(specs.values())


def _call(hook: pluggy.HookCaller) -> list[Spec]:
    implementations = hook.get_hookimpls()
    if hook.name not in hookspecs.YIELDS:
        if all(implementation.optionalhook for implementation in implementations):
            return []
        raise PluginError(f'there is no hook "{hook.name}". {suggest(hook.name, hookspecs.YIELDS)}')
    for implementation in implementations:
        # Whether a parameter with a default is passed depends on pluggy's version, so none is allowed.
        if parameters := inspect.signature(implementation.function).parameters:
            raise PluginError(f"{hook.name} takes no arguments, but declares {', '.join(parameters)}")
    kind = hookspecs.YIELDS[hook.name]
    specs = [spec for result in hook() for spec in result]
    for spec in specs:
        if not isinstance(spec, kind):
            raise PluginError(f"{hook.name} must yield {kind.__name__}, not {type(spec).__name__}")
    return specs
