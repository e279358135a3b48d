"""The warm parent: a Python that has done a guest's imports, and forks a supervisor for each new sandbox.

    host -> parent -> supervisor -> guest

Theory of operation. From the supervisor down, a warm start is a cold one: the same code confines the guest and proves
it. Only the last act differs. In place of `exec`, `WarmStart.execute` resets what an `exec` would have reset, and runs
the command's code in the Python that is already there.

A guest can read all of the parent's memory, so the parent must know no more than any guest may. It is a new Python and
not a fork of the host. A request to it is five descriptors, and only its child reads what lies behind them. And it
runs `site` and its imports on a thread that has a guest's grants and no network, so a `.pth` file or a library finds no
key, project or editable install there either. That thread then ends. The main one stays unconfined, since its children
could otherwise make no namespaces.
"""

import _signal  # type: ignore[import-not-found]
import ctypes
import gc
import marshal
import os
import select
import socket
import struct
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NoReturn

from sandbox_rlm.backends.local import landlock, scratch, syscalls
from sandbox_rlm.backends.local.plan import Plan, Start, watch_exit
from sandbox_rlm.backends.local.supervisor import supervise
from sandbox_rlm.guest import seccomp

_IDLE_SECONDS = 300
_OPTIONS = ["-u", "-X", "utf8", "-c"]  # A command that begins otherwise needs another Python than this one.
_NO_SITE = 6  # its place in `sys.flags`
_PR_SET_MM, _PR_SET_MM_MAP = 35, 14

Place = tuple[Callable[[Any], None], Any]  # a way to replace a value, and that value


def serve(root: str, host: int, descriptor: int) -> NoReturn:
    """`root` is laid out as a sandbox's is. It is the libraries' home while they load, and is then removed."""
    channel, host_exit = socket.socket(fileno=os.dup(descriptor)), watch_exit(host)
    os.close(descriptor)
    try:
        start = WarmStart(Plan.load(root))
    finally:
        os.chdir("/")
        scratch.remove(root)
    if os.getppid() == host:
        _signal.signal(_signal.SIGCHLD, _signal.SIG_IGN)  # The kernel then reaps the supervisors.
        channel.send(marshal.dumps((set(start.variables_read), start.inherited)))
        while select.select([channel.fileno(), host_exit], [], [], _IDLE_SECONDS)[0] == [channel.fileno()]:
            if not (descriptors := socket.recv_fds(channel, 1, 5)[1]):
                break
            if os.fork() == 0:
                try:
                    channel.close()
                    _become_supervisor(host, host_exit, start, *descriptors)
                finally:
                    os._exit(1)
            for each in descriptors:
                os.close(each)
    os._exit(0)


def _become_supervisor(host: int, host_exit: int, start: "WarmStart", root: int, control: int, *stdio: int) -> None:
    os.setsid()
    os.fchdir(root)
    for standard, descriptor in enumerate(stdio):
        os.dup2(descriptor, standard)
    # This is not the host's child, so the host needs a descriptor to learn of its end.
    reply, own_exit = socket.socket(fileno=control), watch_exit(os.getpid())
    socket.send_fds(reply, [b"."], [own_exit])
    for descriptor in (root, own_exit, *stdio):
        os.close(descriptor)
    supervise(os.getcwd(), host, reply.detach(), host_exit, start)


class WarmStart(Start):
    """What the parent loads, and how a guest takes it over. The plan's `command` is the list of libraries."""

    def __init__(self, plan: Plan) -> None:
        self.variables_read: list[str] = []  # A sandbox that sets one of these has to start cold.
        self._directory = scratch.guest_directory(plan.root)
        self._places: list[Place] | None = None
        self._layout = [int(field) for field in _read("/proc/self/stat").rpartition(b")")[2].split()[1:]]
        os.chdir(f"{self._directory}/work")
        code, descriptors = _read(f"{plan.root}/code"), os.listdir("/proc/self/fd")
        for name in [name for name in sys.modules if name.partition(".")[0] == "sandbox_rlm"]:
            del sys.modules[name]  # The guest may have the real package installed.
        gc.disable()
        thread = threading.Thread(target=self._load_confined, args=[plan, code, os.open("/proc/self/status", 0)])
        thread.start()
        thread.join()
        if self._places is None or threading.active_count() > 1 or os.listdir("/proc/self/fd") != descriptors:
            raise RuntimeError("An import failed, or left a thread or a file that a guest would miss.")
        gc.collect()
        gc.freeze()  # or a child's first collection would copy every page
        gc.enable()

    def _load_confined(self, plan: Plan, code: bytes, status: int) -> None:
        seccomp.forgo_new_privileges()
        landlock.restrict(landlock.version(), plan.readable, [self._directory])
        seccomp.drop_capabilities()
        seccomp.install(syscalls.basic(network=False), all_threads=False)
        environ: Any = os.environ
        note, ordinary = self.variables_read.append, type(environ)

        class Watched(ordinary):  # type: ignore[misc, valid-type]
            def __getitem__(self, name: str | bytes) -> Any:
                note(os.fsdecode(name))
                return super().__getitem__(name)

        environ.__class__ = Watched
        # `-S` only put `site` off until now. multiprocessing would hand the flag on to the Pythons that it starts.
        ctypes.pythonapi.PyStructSequence_SetItem(ctypes.py_object(sys.flags), _NO_SITE, ctypes.py_object(0))
        __import__("site")
        modules, boot = marshal.loads(code), dict[str, Any]()
        exec(marshal.loads(modules["guest/boot.py"]), boot)
        preloaded = boot["load_ahead"](modules)
        before = _mapped(status)
        if plan.command:
            _load_libraries(preloaded, plan.command, self.variables_read)
        sys.modules["_sandbox_rlm.guest.bytecode"].uncompiled.clear()  # or every guest would report them again
        self.inherited = _mapped(status) - before
        os.close(status)
        environ.__class__ = ordinary
        self._places = list(_places_that_name(self._directory))

    def execute(self, command: list[str], env: dict[str, str]) -> NoReturn:
        """Reset what an `exec` would have, and run the command's code here."""
        if command[1:-1] != _OPTIONS:
            super().execute(command, env)
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        _signal.signal(_signal.SIGINT, _signal.default_int_handler)
        os.environ.clear()
        os.environ.update(env)
        time.tzset()
        self._show_in_proc(command, env)
        for replace, value in self._places or ():
            replace(_moved(value, self._directory, os.path.dirname(os.getcwd())))
        sys.argv, sys.orig_argv, sys.path = ["-c"], command, ["", *sys.path]
        sys.modules["_sandbox_rlm.guest.memory"].inherited = self.inherited  # type: ignore[attr-defined]
        sys.modules["_sandbox_rlm.guest.preloaded"].finder.first_environment = env
        sys.modules["__main__"] = main = types.ModuleType("__main__")
        os._exit(_run(command[-1], vars(main)))

    def _show_in_proc(self, command: list[str], env: dict[str, str]) -> None:
        """Point /proc/self/cmdline and environ at the guest's own. Where that is refused, they show the parent's."""
        texts = (command, [f"{name}={value}" for name, value in env.items()])
        arguments, variables = (b"".join(os.fsencode(text) + b"\0" for text in each) for each in texts)
        self._strings = ctypes.create_string_buffer(arguments + variables)
        middle = ctypes.addressof(self._strings) + len(arguments)
        sbrk = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_ssize_t)(("sbrk", ctypes.CDLL(None)))
        # The rest of struct prctl_mm_map stays as it is. These are proc(5)'s numbers, and `_layout` begins at 4.
        *code_and_data, stack = (self._layout[field - 4] for field in (26, 27, 45, 46, 47, 28))
        strings = middle - len(arguments), middle, middle, middle + len(variables)
        layout = struct.pack("12QIi", *code_and_data, sbrk(0), stack, *strings, 0, 0, -1)
        try:  # noqa: SIM105
            seccomp.call("prctl", _PR_SET_MM, _PR_SET_MM_MAP, layout, len(layout))
        except OSError:
            pass


def _load_libraries(preloaded: types.ModuleType, libraries: list[str], variables_read: list[str]) -> None:
    preloaded.finder.load(libraries, variables_read)
    # This keeps what it has read of the installed packages, which `import dspy` needs.
    sys.modules["_sandbox_rlm.guest.worker.imports"].describe_guest()


def _run(code: str, namespace: dict[str, Any]) -> int:
    """As `python -c` would. Gives the exit status."""
    try:
        exec(compile(code, "<string>", "exec", dont_inherit=True), namespace)
    except SystemExit as ending:
        if ending.code is None or isinstance(ending.code, int):
            return ending.code or 0
        print(ending.code, file=sys.stderr)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    else:
        return 0
    return 1


def _places_that_name(directory: str) -> Iterator[Place]:
    """Where modules have noted a path in `directory`, such as matplotlib's cache or `tempfile`'s default."""

    def is_inside(value: object) -> bool:
        is_path = type(value) is str or str(type(value).__module__).startswith("pathlib")
        return is_path and str(value).startswith(directory)

    tracked = gc.get_objects()
    # The collector does not track a dict that holds only strings.
    untracked = {
        id(each): each for each in gc.get_referents(*tracked) if type(each) is dict and not gc.is_tracked(each)
    }
    for holder in (*tracked, *untracked.values()):
        if type(holder) in (dict, list):
            for key, value in list(holder.items() if type(holder) is dict else enumerate(holder)):
                if is_inside(value):
                    yield partial(holder.__setitem__, key), value
        elif type(holder) is types.CellType and any(map(is_inside, gc.get_referents(holder))):
            yield partial(setattr, holder, "cell_contents"), holder.cell_contents
        elif type(holder) is types.FunctionType and any(map(is_inside, holder.__defaults__ or ())):
            yield partial(setattr, holder, "__defaults__"), holder.__defaults__


def _moved(value: Any, old: str, new: str) -> Any:
    if type(value) is tuple:
        return tuple(_moved(each, old, new) for each in value)
    is_inside = isinstance(value, (str, os.PathLike)) and str(value).startswith(old)
    return type(value)(new + str(value).removeprefix(old)) if is_inside else value


def _mapped(status: int) -> int:
    """The bytes that count against the limit on this process's data."""
    return int(os.pread(status, 2**16, 0).partition(b"VmData:")[2].split()[0]) << 10


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()
