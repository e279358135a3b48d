"""Decides which packages a guest lacks, and has each sent once.

The user's `packages` go at the start. DSPy, its dependencies and what tables need go when they are first needed. Each
later layer is resolved with the earlier ones held fixed, so a version never changes under running code.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ..connection import Connection
from ..log import logger
from ..protocol.values import loads
from . import bytecode, host_dspy, projects, requirements
from .commands import Commands
from .guest_python import GuestPython
from .layers import Layer, Shipper
from .requirements import Package
from .wheels import Pins, Wheels

_ON_REQUEST = ("numpy", "pandas", "pyarrow")  # all that a guest can ask for, apart from DSPy


class Packages:
    def __init__(self, requested: Sequence[Package], connection: Connection) -> None:
        self._packages = requested
        self._connection = connection
        self._shipper = Shipper(connection)
        self._requested = requirements.Requested()
        self._fixed: list[str] = []  # constraints, which keep what the guest was promised in place
        self._outcomes: dict[tuple[str, ...], list[Layer] | ImportError] = {}
        self._ensured: set[str] = set()
        self._lock = threading.Lock()  # never held while waiting for the worker, which may be waiting for it

    def install_requested(self, until: float) -> None:
        if not self._packages:
            return
        try:
            self._requested = requirements.read(self._packages)
            wanted = list(self._requested.requirements)
            for local in self._requested.local:
                wanted.append(
                    self._shipper.in_use.enter_context(projects.requirement_for(local, self._commands(until)))
                )
        except ValueError as error:
            raise ImportError(str(error)) from None
        guest = self._describe(until)
        limits = [Requirement(line.partition(" --hash")[0]) for line in self._requested.constraints]
        layers = []
        if (names := guest.providers_of(wanted)) is None or not guest.satisfies(
            str(limit) for limit in limits if canonicalize_name(limit.name) in names
        ):
            # Resolved together with DSPy's dependencies, so that a later `import dspy` cannot meet a conflict.
            together = self._resolve([*wanted, *host_dspy.requirements()], guest, until)
            pins = self._wheels(guest, until).resolve(wanted, list(together.values()), {})
            for message in self._wheels(guest, until).passed_over(
                pins, wanted, self._requested.constraints, host_dspy.pins()
            ):
                _warn_once(message)
            layers, names = self._ship(pins, guest, until), list(pins)
        else:  # they may be on no index, so they only narrow later choices
            self._fixed += map(requirements.as_constraint, wanted)
        self._install(layers or [Layer(None, [], names)], until)

    def install_dspy(self, until: float) -> list[str]:
        """Ahead of its first import, in a sandbox that will be copied. Gives the names of all its layers."""
        try:
            self._install(self._layers_for_dspy("dspy", self._describe(until), until), until)
        except ImportError as error:
            logger.warning("The prepared sandboxes will not have DSPy. %s", error)
        return self._describe(until).layers

    def carry_on_from(self, source: "Packages") -> None:
        """In place of `install_requested`, for a copy of the source's sandbox."""
        self._requested, self._fixed = source._requested, list(source._fixed)

    def take_cache_entries(self) -> contextlib.ExitStack:
        """For the copies, whose constraints may name wheels in the cache."""
        return self._shipper.in_use.pop_all()

    def ensure(self, wanted: Sequence[str], until: float) -> None:
        """Have the guest meet these requirements too. From any thread; raises `ImportError` or `OSError`."""
        if not self._ensured.issuperset(wanted):
            guest = self._describe(until)
            self._install(self._layers_beside_the_rest(wanted, guest, until), until)
            self._ensured.update(wanted)

    def layers_for_import(self, module: str, description: bytes, until: float) -> list[Layer]:
        """The answer to a guest's `Need`."""
        guest = GuestPython.read(loads(description))
        try:
            if module in _ON_REQUEST:
                return self._layers_beside_the_rest([module], guest, until)
            if module in ("dspy", "pydantic"):
                return self._layers_for_dspy(module, guest, until)
            raise ImportError("Name it in packages=.")
        except (ImportError, OSError) as error:
            logger.warning("%s", message := f"Could not ship {module:.20} to the sandbox. {error}")
            raise ImportError(message) from None

    def compile_for_later_guests(self, sources: Sequence[str] | None) -> None:
        sandbox = self._connection.sandbox
        if sources and sandbox and sandbox.is_local:
            bytecode.compile_later(sources)

    def close(self) -> None:
        """Let the cache evict what this sandbox used."""
        self._shipper.in_use.close()

    def _layers_for_dspy(self, module: str, guest: GuestPython, until: float) -> list[Layer]:
        if guest.version_of("dspy") == host_dspy.released_version() is not None:
            return []
        wanted = host_dspy.requirements()
        needed = wanted if module == "dspy" else [text for text in wanted if Requirement(text).name == "pydantic"]
        layers = []
        if not guest.satisfies(needed):
            layers += self._once(wanted, lambda: self._ship(self._resolve(wanted, guest, until), guest, until))
        if module == "dspy":
            layers += self._once([], lambda: [self._shipper.ship(host_dspy.recipe(), guest, until)])
        return layers

    def _layers_beside_the_rest(self, wanted: Sequence[str], guest: GuestPython, until: float) -> list[Layer]:
        def make() -> list[Layer]:
            with contextlib.suppress(ImportError):  # what the guest has may be too old, or on no index
                return self._ship(self._resolve(missing, guest, until, list(guest.pins.values())), guest, until)
            return self._ship(self._resolve(missing, guest, until), guest, until)

        missing = [text for text in wanted if not guest.satisfies([text])]
        return self._once(missing, make) if missing else []

    def _once(self, wanted: Sequence[str], make: Callable[[], list[Layer]]) -> list[Layer]:
        """A guest that asks again gets the same answer, so it cannot keep the host busy. A full disk may pass."""
        key = tuple(sorted(wanted))
        with self._lock:
            if key not in self._outcomes:
                try:
                    self._outcomes[key] = make()
                except (ImportError, TimeoutError) as error:
                    self._outcomes[key] = ImportError(str(error))
        if isinstance(outcome := self._outcomes[key], ImportError):
            raise ImportError(str(outcome))
        return outcome

    def _resolve(self, wanted: Sequence[str], guest: GuestPython, until: float, also_fixed: Sequence[str] = ()) -> Pins:
        # Code may have made classes with the guest's pydantic already.
        preferred = host_dspy.pins() | {name: pin for name, pin in guest.pins.items() if name == "pydantic"}
        constraints = [*self._requested.constraints, *self._fixed, *also_fixed]
        return self._wheels(guest, until).resolve(wanted, constraints, preferred)

    def _ship(self, pins: Pins, guest: GuestPython, until: float) -> list[Layer]:
        """The user's own wheels get a layer to themselves, since they change far more often than the rest."""
        present = guest.pins
        lacking = {name: pin for name, pin in pins.items() if pin != present.get(name)}
        own = {name: pin for name, pin in lacking.items() if " @ " in pin and pin not in self._fixed}
        from_index = {name: pin for name, pin in lacking.items() if " @ " not in pin}
        wheels = self._wheels(guest, until)
        recipes = [wheels.recipe(group, self._requested.constraints) for group in (from_index, own) if group]
        layers = [self._shipper.ship(recipe, guest, until) for recipe in recipes]
        self._fixed += pins.values()
        return [layer._replace(with_commands=list(pins)) for layer in layers]

    def _describe(self, until: float) -> GuestPython:
        return GuestPython.read(self._connection.ask("describe", until=until))

    def _install(self, layers: Sequence[Layer], until: float) -> None:
        for layer in layers:
            self._connection.ask("install", *layer, until=until)

    def _wheels(self, guest: GuestPython, until: float) -> Wheels:
        return Wheels(guest, self._commands(until), self._requested.index_options)

    def _commands(self, until: float) -> Commands:
        return Commands(until, self._connection.raise_if_ended)


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)
