"""Gives a guest the packages that it lacks.

Packages travel in layers: directories that the guest puts on its import path. Every layer is made the same way. The
guest describes what it has, uv chooses versions that fit it, and `_ship` sends those that it lacks. There are two
occasions for that:

- At the start, `install_requested` sends the user's `packages`.
- On demand, `_layers_for` sends DSPy, what a table needs, or an entry of `installable`. The host asks with `ensure`.
  The guest asks in the middle of a step, and installs what `layers_for_import` answers.

A step's own import asks at once. A library's import does not, since libraries try many that they can do without. Nor
can a subprocess ask. If either of those really needed the module, the step's output says so, and `after_step` sends it.

A version never changes under running code. Each that was shipped is held fixed in all later choices, and so is each
of the guest's own that it has imported. Only DSPy and the libraries of tables may replace one of the latter, as a call
cannot go on without them. The start allows for DSPy's dependencies, so a later `import dspy` meets no conflict.
"""

import contextlib
import functools
import posixpath
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from packaging.requirements import Requirement

from ..connection import Connection
from ..protocol.messages import Done
from ..protocol.stream import ProtocolError
from ..telemetry import logger
from ..transfer.files import Source
from ..values.codec import loads
from . import bytecode, host_dspy, projects, requirements
from .commands import Commands
from .guest_python import GuestPython
from .installable import FOR_VALUES, Installable, name_of
from .layers import Layer, Shipper
from .requirements import Package
from .wheels import NoWheels, Pins, Wheels, is_by_url

T = TypeVar("T")

# These come with all of DSPy's dependencies. Classes made with pydantic are handed to DSPy, so both need the same one.
_WITH_DSPYS_DEPENDENCIES = ("dspy", "pydantic")
_MISSING_MODULE = re.compile(r"No module named '(\w{1,60})[.']")
_PIP_INSTALL = re.compile(r"""[!%]pip|pip3?["', ]+install|pip\.main\(""")
_MOST_MISSING = 5  # modules that one step's output can send for


class Packages:
    """The packages of one sandbox. `until` is always a deadline by `time.monotonic`."""

    def __init__(self, requested: Sequence[Package], connection: Connection, installable: Sequence[str] = ()) -> None:
        self._option = requested
        self._installable = Installable(installable)
        self._connection = connection
        self._shipper = Shipper(connection)
        self._requested = requirements.Requested()  # the option, once its files have been read
        self._project_modules: dict[str, Path] = {}  # as `projects.modules_in` gives them
        self._copies_in_use: dict[str, str] = {}  # for some of those, the path of the guest's copy
        self._fixed: list[str] = []  # constraints that keep the guest's versions as they are
        self._shipped: dict[str, Layer] = {}  # by pin: the layer that holds it
        self._answers: dict[tuple[str, ...], list[Any] | ImportError] = {}
        self._ensured: set[str] = set()
        self._sent_on_demand: set[str] = set()  # names of distributions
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

    def names_in_use(self, until: float) -> list[str]:
        """What another sandbox needs on demand to go on with this one's work. Give it to `ensure_again` there.

        It has what was sent, and what this guest imported of its own, which one on another backend may lack.
        """
        names = {*self._sent_on_demand, *self._describe(until).imported}
        return sorted(name for name in names if self._installable.requirements_for([name]))

    def ensure_again(self, names: Sequence[str], until: float) -> None:
        """`ensure` another sandbox's `names_in_use`, except those that are no longer in `installable`."""
        self.ensure(self._installable.requirements_for(names), until)

    def layers_for_import(self, module: str, body: bytes, until: float) -> list[Layer]:
        """The answer to a guest's `Need`: no layers if the module is not listed. Raises `ImportError`."""
        match loads(body):
            case [description, bool(is_for_values)]:
                guest = GuestPython.read(description)
            case _:
                raise ProtocolError("a malformed request for a module")
        with _failure_reported(module):
            if is_for_values and module in FOR_VALUES:
                return self._layers_for([module], guest, until)
            return self._layers_for(self._providers_of(module, guest, until), guest, until)

    def after_step(self, code: str, done: Done, is_read_by_model: bool) -> Done:
        """Send the modules that a step's text reports as missing, and add to the text what the model should do.

        What a step printed for a program to read is left as it is.
        """
        if done.outcome not in ("raised", "syntax") and not (is_read_by_model and done.outcome == "printed"):
            return done
        until = self._connection.deadline()
        lines = [self._send_missing(module, until) for module in self._reported_missing(done.text, until)]
        if "pip" in code and _PIP_INSTALL.search(code):
            lines.append(self._what_can_be_had())
        if not any(lines):
            return done
        parts = filter(None, [done.text.removesuffix("\n"), *dict.fromkeys(lines)])
        return done._replace(text="".join(f"{part}\n" for part in parts))

    def import_projects_from(self, sent: Mapping[str, Source]) -> None:
        """Have the guest import the listed projects from its own copies of them, which the model can edit.

        `sent` is what the guest has been given, by its path there. Of two copies, the later is used. Raises `OSError`.
        """
        copies = {
            member: posixpath.join(path, *file.relative_to(top).parts)
            for member, file in self._project_modules.items()
            for path, source in sent.items()
            if not isinstance(source, bytes) and file.is_relative_to(top := Path(source).expanduser().resolve())
        }
        if not copies.items() <= self._copies_in_use.items():
            self._connection.ask("import_from_copies", copies, until=self._connection.deadline())
            self._copies_in_use |= copies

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
        self._project_modules = source._project_modules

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
            wanted = list(self._requested.requirements)
            for local in self._requested.local:
                own = self._shipper.in_use.enter_context(projects.built(local, self._commands(until)))
                wanted += own.requirements
                if local.path.is_dir():
                    self._project_modules |= projects.modules_in(own)
            return wanted
        except ValueError as error:
            raise ImportError(str(error)) from None

    def _already_met_by(self, wanted: Sequence[str], guest: GuestPython) -> list[str] | None:
        """The guest's distributions that meet `wanted` within the user's constraints, or None if they do not."""
        if (names := guest.providers_of(wanted)) is None:
            return None
        limits = [Requirement(line.partition(" --hash")[0]) for line in self._requested.constraints]
        fits = guest.satisfies(str(limit) for limit in limits if name_of(limit.name) in names)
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

    def _reported_missing(self, text: str, until: float) -> list[str]:
        """The modules that a step's text reports as missing, in Python's words or in a library's own.

        A library's words are such as "matplotlib is required for plotting". Data may say the same, so they count only
        if something in the guest has tried to import the module.
        """
        modules = _MISSING_MODULE.findall(text)
        complaints = "\n".join(line for line in text.splitlines() if "install" in line or "required" in line)
        if complaints and (named := self._installable.modules_named_in(complaints)):
            with contextlib.suppress(OSError):
                looked_for = self._describe(until).looked_for
                modules += [module for module in named if module in looked_for]
        return list(dict.fromkeys(modules))[:_MOST_MISSING]

    def _send_missing(self, module: str, until: float) -> str:
        """Gives what to tell the model, which is nothing if the guest had the module all along."""
        try:
            with _failure_reported(module):
                guest = self._describe(until)
                if not (wanted := self._providers_of(module, guest, until)):
                    return self._what_can_be_had()
                self._install(layers := self._layers_for(wanted, guest, until), until)
        except ImportError as error:
            return str(error)
        return f"{module} has now been installed. Run the code that needed it again." if layers else ""

    def _what_can_be_had(self) -> str:
        if names := ", ".join(self._installable.names):
            return f"Do not install packages. Use what is installed, or just import any of these: {names}."
        return "Do not install packages. Use the standard library and what is installed."

    def _providers_of(self, module: str, guest: GuestPython, until: float) -> list[str]:
        def look_inside(wanted: list[str]) -> list[str]:
            return self._once(["modules of", *wanted], lambda: self._wheels(guest, until).modules_of(wanted))

        return self._installable.providers_of(module, look_inside)

    def _layers_for(self, wanted: Sequence[str], guest: GuestPython, until: float) -> list[Layer]:
        """What the guest must install to meet `wanted`."""
        layers, missing = [], []
        for text in wanted:
            if text in _WITH_DSPYS_DEPENDENCIES:
                layers += self._layers_for_dspy(text, guest, until)
            elif not guest.satisfies([text]):
                missing.append(text)
        if missing:
            layers += self._once(missing, lambda: self._ship(self._choose_more(missing, guest, until), guest, until))
        with self._lock:
            self._sent_on_demand = self._sent_on_demand.union(map(name_of, missing))
        return layers

    def _layers_for_dspy(self, name: str, guest: GuestPython, until: float) -> list[Layer]:
        """DSPy's dependencies come from the index, like any package. DSPy itself is a copy of the host's."""
        if guest.version_of("dspy") == host_dspy.released_version() is not None:
            return []
        dependencies = host_dspy.requirements()
        needed = [text for text in dependencies if name in ("dspy", Requirement(text).name)]
        layers = []
        if not guest.satisfies(needed):
            layers += self._once(
                dependencies, lambda: self._ship(self._choose(dependencies, guest, until), guest, until)
            )
        if name == "dspy":
            layers += self._once(["dspy"], lambda: [self._shipper.ship(host_dspy.recipe(), guest, until)])
        return layers

    def _choose_more(self, wanted: Sequence[str], guest: GuestPython, until: float) -> Pins:
        """Versions of `wanted`, of what it needs, and of the companions of those that are new to the guest."""
        pins = self._choose_with_fewest_changes(wanted, guest, until)
        companions = self._installable.companions_of(_not_in(guest, pins))
        if more := [text for text in _not_in(guest, companions) if name_of(text) not in pins and text not in wanted]:
            return self._choose_more([*wanted, *more], guest, until)
        return pins

    def _choose_with_fewest_changes(self, wanted: Sequence[str], guest: GuestPython, until: float) -> Pins:
        """A version that the guest has cannot be kept if it is too old for `wanted`, or is on no index."""
        # What arrives now as a dependency has to suit whatever may be asked for later.
        later = [*self._installable.requirements_for(self._installable.names), *host_dspy.requirements()]
        limits = [requirements.as_constraint(text) for text in _not_in(guest, later) if text != name_of(text)]
        everything = list(guest.pins.values())
        imported = [pin for name, pin in guest.pins.items() if name in guest.imported]
        may_replace_imported = all(text in FOR_VALUES for text in wanted)
        *first_tries, last_try = [everything, imported, []] if may_replace_imported else [everything, imported]
        for keep in first_tries:
            try:
                return self._choose(wanted, guest, until, [*limits, *keep])
            except NoWheels as failure:
                if not failure.is_conflict:
                    raise
        return self._choose(wanted, guest, until, [*limits, *last_try])

    def _once(self, wanted: Sequence[str], make: Callable[[], list[T]]) -> list[T]:
        """A guest that asks again gets the same answer or the same error, so it cannot keep the host busy.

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

        The user's own wheels get a layer to themselves, since they change far more often than the rest. No version is
        in two layers: if the guest has yet to install the one that holds it, it is given that layer again.
        """
        present = guest.pins
        lacking = {name: pin for name, pin in pins.items() if pin != present.get(name)}
        new = {name: pin for name, pin in lacking.items() if pin not in self._shipped}
        own = {name: pin for name, pin in new.items() if is_by_url(pin) and pin not in self._fixed}
        from_index = {name: pin for name, pin in new.items() if not is_by_url(pin)}
        for group in filter(None, (from_index, own)):
            recipe = self._wheels(guest, until).recipe(group, self._requested.constraints)
            self._shipped |= dict.fromkeys(group.values(), self._shipper.ship(recipe, guest, until))
        self._fixed += pins.values()
        layers = {layer.name: layer for pin, layer in self._shipped.items() if pin in lacking.values()}
        return [layer._replace(with_commands=list(pins)) for layer in layers.values()]

    def _install(self, layers: Sequence[Layer], until: float) -> None:
        for layer in layers:
            self._connection.ask("install", *layer, until=until)

    def _wheels(self, guest: GuestPython, until: float) -> Wheels:
        return Wheels(guest, self._commands(until), self._requested.index_options)

    def _commands(self, until: float) -> Commands:
        return Commands(until, self._connection.raise_if_ended)


@contextlib.contextmanager
def _failure_reported(module: str) -> Iterator[None]:
    """The user gets a warning, and the `ImportError` is for the model."""
    try:
        yield
    except (ImportError, OSError) as error:
        logger.warning("%s", message := f"Could not ship {module:.60} to the sandbox. {error}")
        raise ImportError(message) from None


def _not_in(guest: GuestPython, wanted: Iterable[str]) -> list[str]:
    """The requirements of which the guest has no version at all."""
    return [text for text in wanted if guest.version_of(name_of(text)) is None]


def _preferred_for(guest: GuestPython) -> Pins:
    """The host's versions, but the guest's own pydantic: its code may have made classes with that already."""
    return host_dspy.pins() | {name: pin for name, pin in guest.pins.items() if name == "pydantic"}


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)
