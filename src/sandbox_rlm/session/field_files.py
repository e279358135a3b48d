"""Moves the files of `File` and `Directory` values, each once.

They are met deep inside an encoder or a pydantic validator, often between two calls of `execute`. So they find their
sandbox through a context variable, which each step sets, and which its tools inherit.
"""

import contextlib
import contextvars
import dataclasses
import hashlib
import posixpath
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path

from ..connection import Connection
from ..errors import Ended, StepFailed
from ..protocol.limits import MAX_OUTPUT_BYTES, MAX_OUTPUT_FILES
from ..protocol.listing import FOLDER, Listing
from ..protocol.stream import ProtocolError
from ..transfer import files, git_folders, mirror
from ..transfer.mounts import Mounts
from ..transfer.outputs import Outputs
from ..transfer.sources import HostPath, Item, joined, select

_current: contextvars.ContextVar["weakref.ref[FieldFiles]"] = contextvars.ContextVar("sandbox_rlm_field_files")

_CLOCK_TICK_SECONDS = 0.01
_NO_SANDBOX = (
    "no sandbox is running, and text is never taken as a path on the host. In your own code, pass File(path) or "
    "Directory(path). As an output field it needs dspy.RLM or dspy.Flex on a SandboxInterpreter."
)


class FieldFiles:
    """Any thread may use it."""

    def __init__(
        self, connection: Connection, outputs: Outputs, on_held_back: Callable[[dict[str, str]], None]
    ) -> None:
        self._connection, self._outputs, self._on_held_back = connection, outputs, on_held_back
        self.mounts = Mounts({}, {}, None)  # set during the start
        self._lock = threading.Lock()
        self._step_thread: threading.Thread | None = None
        self._turn = 0
        self._is_between_turns = False
        self._is_in_call = False  # of an RLM or a Flex
        self._last_number = 0  # of a folder that holds one copy, on either side
        self._inputs: dict[HostPath, str] = {}  # of this call: where the guest has each
        self._sent: dict[str, tuple[str, Listing | None]] = {}  # by the state of the host's files
        self._named: dict[str, None] = {}  # paths in the guest that an answer spoke of
        self._directory: Path | None = None
        self._fetched: dict[str, tuple[Listing, Path]] = {}  # by path in the guest
        self._answers: dict[tuple[str, bool], Path | str] = {}  # Flex asks again once the sandbox is gone
        self._bytes_left, self._files_left = MAX_OUTPUT_BYTES, MAX_OUTPUT_FILES

    @staticmethod
    def current() -> "FieldFiles":
        reference = _current.get(None)
        if not (current := reference and reference()):
            raise ValueError(_NO_SANDBOX)
        return current

    @property
    def inputs(self) -> dict[str, HostPath]:
        """The inputs of this call that the guest has, by their path there."""
        return {path: source for source, path in self._inputs.copy().items()}

    def begin_step(self, turn: int) -> None:
        _current.set(weakref.ref(self))
        self._step_thread = threading.current_thread()
        self._turn, self._is_between_turns, self._answers = turn, False, {}
        if not self._is_in_call:
            self._inputs = {}

    def hold_inputs(self) -> None:
        """Until the turn ends. A fresh copy in the middle of a call would take the model's edits away from it."""
        self._is_in_call = True

    def end_turn(self) -> None:
        self._is_between_turns, self._is_in_call, self._inputs = True, False, {}

    def copies_of_inputs(self) -> tuple[dict[str, str], int]:
        """The arguments for `carry_on_from`. They hold no path of the host's."""
        return {key: path for key, (path, as_sent) in self._sent.items() if as_sent is None}, self._last_number

    def carry_on_from(self, copies: dict[str, str], last_number: int) -> None:
        """In a sandbox that has been given another's working directory, with its `sandbox_inputs`."""
        self._sent, self._last_number = {key: (path, None) for key, path in copies.items()}, last_number

    def note_files_named_in(self, answer: str | None) -> None:
        """With None the answer is not known, and may name any file that the code wrote."""
        with contextlib.suppress(OSError, Ended):  # the answer matters more than the warning
            paths = self._connection.ask("written", answer, until=self._connection.deadline())
            if type(paths) is not list or not all(type(path) is str for path in paths):
                raise ProtocolError("a malformed list of files")
            self._named |= dict.fromkeys(paths)

    def take_named(self) -> list[str]:
        named, self._named = self._named, {}
        return list(named)

    def has_fetched(self, path: str) -> bool:
        return any(_is_within(path, top) or top == "." for top in list(self._fetched))

    def send(self, source: HostPath) -> str:
        """Its path in the guest. An input is looked at once in a call, and anything else every time.

        It raises `StepFailed` for what code in the guest can mend, and can then be repeated.
        """
        with self._lock:
            if threading.current_thread() is not self._step_thread:
                return self._send_unless_there(source, must_be_untouched=True)
            if source not in self._inputs:
                self._inputs[source] = self._send_unless_there(source, must_be_untouched=False)
            return self._inputs[source]

    def fetch(self, text: str, *, is_folder: bool) -> Path:
        """The host's copy of what the guest calls `text`. The guest picks only its last part. Raises `ValueError`."""
        with self._lock:
            if not (self._connection.ended or self._is_between_turns):
                try:
                    self._answers[text, is_folder] = self._fetch(text, is_folder)
                except ProtocolError as error:
                    self._connection.end(Ended(error.explanation()))
                    self._answers[text, is_folder] = error.explanation()
                except OSError as error:
                    self._answers[text, is_folder] = f"{text!r:.200} could not be copied: {error.strerror or error}"
                except (Ended, ValueError) as error:
                    self._answers[text, is_folder] = str(error)
            answer = self._answers.get((text, is_folder), _NO_SANDBOX)
        if isinstance(answer, str):
            raise ValueError(answer)
        return answer

    def _send_unless_there(self, source: HostPath, must_be_untouched: bool) -> str:
        name, connection = source.path.name or "root", self._connection
        try:
            if mounted := self.mounts.path_of(source, connection, must_be_untouched):
                return mounted
            items = list(select(source, name))
            state = dataclasses.astuple(source), [item.version for item in items], must_be_untouched
            key = hashlib.sha256(ascii(state).encode()).hexdigest()  # the same in every process
            if key in self._sent:
                path, as_sent = self._sent[key]
                if self._is_still_there(path, as_sent):
                    return path
            _wait_for_the_clock(items)
            path = f"sandbox_inputs/{self._next_number()}/{name}"
            with connection.kept_alive():
                self._on_held_back(files.send_selected({path: items}, connection, connection.deadline()))
            as_sent = mirror.ask_for_listing(connection, path, thorough=False) if must_be_untouched else None
        except files.NeverFits as error:
            raise ValueError(f"{name!r} does not fit. {error.strerror}") from None
        except OSError as error:
            raise StepFailed("", f"{name!r} could not be sent to the sandbox. {error.strerror or error}") from None
        self._sent[key] = path, as_sent
        return path

    def _next_number(self) -> int:
        self._last_number += 1
        return self._last_number

    def _is_still_there(self, path: str, as_sent: Listing | None) -> bool:
        if as_sent is None:  # code may have changed it, but not moved it away
            return self._connection.ask("exists", path, until=self._connection.deadline()) is True
        return mirror.ask_for_listing(self._connection, path, thorough=False) == as_sent

    def _fetch(self, text: str, is_folder: bool) -> Path:
        match self._connection.ask("locate", text, until=self._connection.deadline()):
            case [str(absolute), str(path)]:
                listing = mirror.ask_for_listing(self._connection, absolute, thorough=True)
                listing = self.mounts.without_hidden(path, listing)
            case _:
                raise ProtocolError("a malformed path")
        if "" not in listing:
            raise ValueError(f"there is nothing at {text!r:.200}. Write it first, or correct the path.")
        if (listing[""].kind == FOLDER) != is_folder:
            raise ValueError(f"{text!r:.200} is {'not ' * is_folder}a directory.")
        if problems := mirror.unfinished_in(listing):
            raise ValueError(mirror.describe(problems, path))
        if path not in self._fetched or self._fetched[path][0] != listing:
            self._fetched[path] = listing, self._among_outputs(path, listing) or self._copy(absolute, listing)
        return self._fetched[path][1]

    def _among_outputs(self, path: str, listing: Listing) -> Path | None:
        """Where the host already has all of it. Not in a conversation, where a later turn may change it."""
        if self._turn or not _is_within(path, "outputs"):
            return None
        return self._outputs.copy_of(path.removeprefix("outputs").removeprefix("/"), listing)

    def _copy(self, absolute: str, listing: Listing) -> Path:
        parent, name = posixpath.split(absolute)
        size, count = sum(each.size for each in listing.values()), sum(each.has_contents for each in listing.values())
        if size > self._bytes_left or count > self._files_left:
            raise ValueError(mirror.describe({name: mirror.TOO_MUCH}, parent))
        if not mirror.is_safe(name) or git_folders.screen({name: listing[""]}).left_out:
            raise ValueError(f"{absolute!r:.200} has no name that the user's copy could take. Rename it.")
        self._bytes_left, self._files_left = self._bytes_left - size, self._files_left - count
        if not self._directory:
            beside = self._outputs.directory
            self._directory = Path(
                f"{beside}-submitted" if beside else tempfile.mkdtemp(prefix="sandbox-rlm-submitted-")
            )
        copy = mirror.Mirror(self._connection, parent, self._directory / str(self._next_number()))
        if problems := copy.update({joined(name, below): entry for below, entry in listing.items()}):
            copy.update({})
            self._bytes_left, self._files_left = self._bytes_left + size, self._files_left + count
            raise ValueError(mirror.describe(problems, parent))
        return copy.target / name


def _wait_for_the_clock(items: list[Item]) -> None:
    """File times are coarse. After this, any further change gets another time."""
    newest = max(max(item.status.st_ctime, item.status.st_mtime) for item in items)
    if abs(time.time() - newest) < 2 * _CLOCK_TICK_SECONDS:
        time.sleep(_CLOCK_TICK_SECONDS)


def _is_within(path: str, top: str) -> bool:
    return f"{path}/".startswith(f"{top}/")
