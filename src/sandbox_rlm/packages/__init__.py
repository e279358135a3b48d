"""Gives a guest the packages that it lacks.

Packages travel in layers: directories that the guest puts on its import path. Every layer is made the same way. The
guest describes what it has, uv chooses versions that fit it, and `_ship` sends those that it lacks. There are two
occasions for that:

- At the start, `install_requested` sends the user's `packages`.
- On demand, `_layers_for` sends any other requirement, such as DSPy or what a table needs. The host asks with `ensure`.
  The guest asks in the middle of a step, and installs what `layers_for_import` answers.

Each version that was shipped is held fixed in all later choices, so it never changes under running code. The start
allows for DSPy's dependencies already, so a later `import dspy` cannot meet a conflict.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ..connection import Connection
from ..telemetry import logger
from ..values.codec import loads
from . import bytecode, host_dspy, projects, requirements
from .commands import Commands
from .guest_python import GuestPython
from .layers import Layer, Shipper
from .requirements import Package
from .wheels import Pins, Wheels, is_by_url

# The modules that a guest may ask for, and the requirement that provides each.
_ON_DEMAND = {name: name for name in ("dspy", "pydantic", "numpy", "pandas", "pyarrow")}
# These come with all of DSPy's dependencies. Classes made with pydantic are handed to DSPy, so both need the same one.
_WITH_DSPYS_DEPENDENCIES = ("dspy", "pydantic")


class Packages:
    """The packages of one sandbox. `until` is always a deadline by `time.monotonic`."""

    def __init__(self, requested: Sequence[Package], connection: Connection) -> None:
        self._option = requested
        self._connection = connection
        self._shipper = Shipper(connection)
        self._requested = requirements.Requested()  # the option, once its files have been read
        self._fixed: list[str] = []  # constraints that keep the guest's versions as they are
        self._answers: dict[tuple[str, ...], list[Layer] | ImportError] = {}
        self._ensured: set[str] = set()
        self._lock = threading.Lock()  # never held while waiting for the worker, which may be waiting for it

    def install_requested(self, until: float) -> None:
        """Have the guest meet the user's `packages`. Raises `ImportError` or `OSError`."""
        if not self._option:
            return
        wanted = self._read_requested(until)
        guest = self._describe(until)
        names = self._already_met_by(wanted, guest)
        if names is None:
            pins = self._choose_requested(wanted, guest, until)
            layers, names = self._ship(pins, guest, until), list(pins)
        else:  # the guest's copies may be on no index, so they are not pinned, and only narrow later choices
            layers = []
            self._fixed += map(requirements.as_constraint, wanted)
        # With nothing to send, a layer with no files still puts the packages' commands on PATH.
        self._install(layers or [Layer(None, [], names)], until)

    def ensure(self, wanted: Sequence[str], until: float) -> None:
        """Have the guest meet these requirements too. From any thread; raises `ImportError` or `OSError`."""
        if not self._ensured.issuperset(wanted):
            self._install(self._layers_for(wanted, self._describe(until), until), until)
            self._ensured.update(wanted)

    def layers_for_import(self, module: str, description: bytes, until: float) -> list[Layer]:
        """The answer to a guest's `Need`. Raises `ImportError`, for the guest to raise in turn."""
        guest = GuestPython.read(loads(description))
        try:
            if module not in _ON_DEMAND:
                raise ImportError("Name it in packages=.")
            return self._layers_for([_ON_DEMAND[module]], guest, until)
        except (ImportError, OSError) as error:
            logger.warning("%s", message := f"Could not ship {module:.20} to the sandbox. {error}")
            raise ImportError(message) from None

    def install_dspy(self, until: float) -> list[str]:
        """`ensure` DSPy in a sandbox that `prepare()` will copy. Gives the names of all the sandbox's layers."""
        try:
            self.ensure(["dspy"], until)
        except ImportError as error:
            logger.warning("The prepared sandboxes will not have DSPy. %s", error)
        return self._describe(until).layers

    def carry_on_from(self, source: "Packages") -> None:
        """In a copy of the source's sandbox, which has the packages already, call this and not `install_requested`."""
        self._requested, self._fixed = source._requested, list(source._fixed)

    def take_cache_entries(self) -> contextlib.ExitStack:
        """Keep this sandbox's cache entries until the result is closed. Its copies' constraints name wheels there."""
        return self._shipper.in_use.pop_all()

    def compile_for_later_guests(self, sources: Sequence[str] | None) -> None:
        """`sources` are modules for which the guest found no bytecode."""
        sandbox = self._connection.sandbox
        if sources and sandbox and sandbox.is_local:
            bytecode.compile_later(sources)

    def close(self) -> None:
        """Let the cache evict what this sandbox used."""
        self._shipper.in_use.close()

    # At the start

    def _read_requested(self, until: float) -> list[str]:
        """The user's `packages` as requirements. Each project is built into a wheel here."""
        try:
            self._requested = requirements.read(self._option)
            own = [projects.requirement_for(local, self._commands(until)) for local in self._requested.local]
            return [*self._requested.requirements, *map(self._shipper.in_use.enter_context, own)]
        except ValueError as error:
            raise ImportError(str(error)) from None

    def _already_met_by(self, wanted: Sequence[str], guest: GuestPython) -> list[str] | None:
        """The guest's distributions that meet `wanted` within the user's constraints, or None if they do not."""
        if (names := guest.providers_of(wanted)) is None:
            return None
        limits = [Requirement(line.partition(" --hash")[0]) for line in self._requested.constraints]
        fits = guest.satisfies(str(limit) for limit in limits if canonicalize_name(limit.name) in names)
        return names if fits else None

    def _choose_requested(self, wanted: Sequence[str], guest: GuestPython, until: float) -> Pins:
        """Versions that suit DSPy's dependencies too. Those that only DSPy needs are left out until it is imported."""
        wheels = self._wheels(guest, until)
        with_dspy = self._choose([*wanted, *host_dspy.requirements()], guest, until)
        pins = wheels.resolve(wanted, list(with_dspy.values()), {})
        for message in wheels.passed_over(pins, wanted, self._requested.constraints, _preferred_for(guest)):
            _warn_once(message)
        return pins

    # On demand

    def _layers_for(self, wanted: Sequence[str], guest: GuestPython, until: float) -> list[Layer]:
        """What the guest must install to meet `wanted`."""
        layers = []
        for name in _WITH_DSPYS_DEPENDENCIES:
            if name in wanted:
                layers += self._layers_for_dspy(name, guest, until)
        missing = [text for text in wanted if text not in _WITH_DSPYS_DEPENDENCIES and not guest.satisfies([text])]
        if missing:
            layers += self._from_index(missing, guest, until, keep=list(guest.pins.values()))
        return layers

    def _layers_for_dspy(self, name: str, guest: GuestPython, until: float) -> list[Layer]:
        """DSPy's dependencies come from the index, like any package. DSPy itself is a copy of the host's."""
        if guest.version_of("dspy") == host_dspy.released_version() is not None:
            return []
        dependencies = host_dspy.requirements()
        needed = [text for text in dependencies if name in ("dspy", Requirement(text).name)]
        layers = []
        if not guest.satisfies(needed):
            layers += self._from_index(dependencies, guest, until)
        if name == "dspy":
            layers += self._once(["dspy"], lambda: [self._shipper.ship(host_dspy.recipe(), guest, until)])
        return layers

    def _from_index(
        self, wanted: Sequence[str], guest: GuestPython, until: float, keep: Sequence[str] = ()
    ) -> list[Layer]:
        """The pins in `keep` hold if they can. They cannot if one is too old for `wanted`, or is on no index."""

        def make() -> list[Layer]:
            if keep:
                with contextlib.suppress(ImportError):
                    return self._ship(self._choose(wanted, guest, until, keep), guest, until)
            return self._ship(self._choose(wanted, guest, until), guest, until)

        return self._once(wanted, make)

    def _once(self, wanted: Sequence[str], make: Callable[[], list[Layer]]) -> list[Layer]:
        """A guest that asks again gets the same layers or the same error, so it cannot keep the host busy.

        An `OSError` such as a full disk is not remembered, since it may have been mended by then.
        """
        key = tuple(sorted(wanted))
        with self._lock:
            if key not in self._answers:
                try:
                    self._answers[key] = make()
                except (ImportError, TimeoutError) as error:
                    self._answers[key] = ImportError(str(error))
        if isinstance(answer := self._answers[key], ImportError):
            raise ImportError(str(answer))
        return answer

    # The steps that both occasions take

    def _describe(self, until: float) -> GuestPython:
        return GuestPython.read(self._connection.ask("describe", until=until))

    def _choose(self, wanted: Sequence[str], guest: GuestPython, until: float, keep: Sequence[str] = ()) -> Pins:
        constraints = [*self._requested.constraints, *self._fixed, *keep]
        return self._wheels(guest, until).resolve(wanted, constraints, _preferred_for(guest))

    def _ship(self, pins: Pins, guest: GuestPython, until: float) -> list[Layer]:
        """Send those of `pins` that the guest lacks, and hold all of them fixed from now on.

        The user's own wheels get a layer to themselves, since they change far more often than the rest.
        """
        present = guest.pins
        lacking = {name: pin for name, pin in pins.items() if pin != present.get(name)}
        own = {name: pin for name, pin in lacking.items() if is_by_url(pin) and pin not in self._fixed}
        from_index = {name: pin for name, pin in lacking.items() if not is_by_url(pin)}
        wheels = self._wheels(guest, until)
        recipes = [wheels.recipe(group, self._requested.constraints) for group in (from_index, own) if group]
        layers = [self._shipper.ship(recipe, guest, until) for recipe in recipes]
        self._fixed += pins.values()
        return [layer._replace(with_commands=list(pins)) for layer in layers]

    def _install(self, layers: Sequence[Layer], until: float) -> None:
        for layer in layers:
            self._connection.ask("install", *layer, until=until)

    def _wheels(self, guest: GuestPython, until: float) -> Wheels:
        return Wheels(guest, self._commands(until), self._requested.index_options)

    def _commands(self, until: float) -> Commands:
        return Commands(until, self._connection.raise_if_ended)


def _preferred_for(guest: GuestPython) -> Pins:
    """The host's versions, but the guest's own pydantic: its code may have made classes with that already."""
    return host_dspy.pins() | {name: pin for name, pin in guest.pins.items() if name == "pydantic"}


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)
