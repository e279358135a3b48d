"""Decides which local sandboxes are forked from a warm parent (see `parent`), and keeps that parent up to date.

Theory of operation. A parent stands for one moment of the host: the libraries then installed, and all that a child
process then inherited. `_circumstances` sums that up, and a parent serves only while it stays the same. A program that
makes one sandbox has no use for a parent, so one is started when the same circumstances come a second time. It is
replaced by a larger one when guests have imported more libraries.

Nobody waits for a parent. Until one is ready, if it fails, or if a sandbox could tell, the start is cold.
"""

import atexit
import marshal
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import uuid
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from sandbox_rlm import guest_code
from sandbox_rlm.backends.base import BackendError, Spec
from sandbox_rlm.backends.local import policy, scratch
from sandbox_rlm.backends.local.plan import Plan
from sandbox_rlm.cache import bytecode_directory, cache_directory, module_directories, new_layer_directory
from sandbox_rlm.guest.preloaded import LIBRARIES

# What Python, the C library and the libraries' compiled code read as they load. The parent reports what Python code
# asked for by name, which leaves out tqdm, since that searches the whole environment.
_READ_AT_START = re.compile(
    "HOME$|TMPDIR$|PYTHON|LANG|LC_|LOCPATH|GCONV_|LD_|GLIBC_|MALLOC_|MIMALLOC_|JE_|OPENSSL_|FONTCONFIG_|FREETYPE_|"
    "OMP_|GOMP_|KMP_|GOTO|OPENBLAS_|MKL_|BLIS_|NPY_|NUMPY_|ARROW_|TQDM_"
)
_INHERITED = re.compile(r"^(?:Umask|[UG]id|Groups|SigIgn|Cap|NoNewPrivs|Seccomp|Cpus_allowed).*", re.MULTILINE)


class Parent:
    """The host's end of one. Any thread may call `grants` and `fork`. The rest needs the lock of `_Parents`."""

    def __init__(self, launcher: str, libraries: list[str], memory_mb: int) -> None:
        self.libraries = libraries
        self.is_ready = False
        self._grants: dict[bool, policy.Grants] = {}
        self._root = new_layer_directory(f"warm-{uuid.uuid4().hex}") or tempfile.mkdtemp(prefix="sandbox-rlm-")
        with ExitStack() as on_failure:
            on_failure.callback(scratch.remove, self._root)
            self._prepare(memory_mb)
            self.channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            on_failure.callback(self.channel.close)
            arguments = [launcher, self._root, str(os.getpid()), str(theirs.fileno()), "warm"]
            with theirs:
                # Python notes at its start that its streams cannot seek, so these are pipes, as a guest's will be.
                self.process = subprocess.Popen(
                    [policy.python(), "-S", "-u", "-X", "utf8", *arguments],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    pass_fds=[theirs.fileno()],
                    cwd="/",
                    env=self._env,
                    start_new_session=True,
                )
            on_failure.pop_all()
        self.channel.setblocking(False)
        for pipe in filter(None, (self.process.stdin, self.process.stdout, self.process.stderr)):
            pipe.close()

    def _prepare(self, memory_mb: int) -> None:
        scratch.lay_out(self._root)
        bytecode = bytecode_directory()
        grants = self.grants(network=False).with_cached(bytecode)
        directory = scratch.guest_directory(self._root)
        self._env = policy.guest_environment(directory, memory_mb, grants, {"PYTHONHASHSEED": "0"}, bytecode)
        del self._env["SLURM_MEM_PER_NODE"]  # It follows each sandbox's cap, and nothing reads it at import.
        Plan(self._root, self.libraries, {}, grants.readable, {}, False, 0, 0, "").save()
        Path(self._root, "code").write_bytes(guest_code.marshalled(as_bytecode=True))

    def is_alive(self) -> bool:
        """It also takes the parent's report, if that has come."""
        if not self.is_ready:
            with suppress(OSError, EOFError):
                self._variables_read, self._size = marshal.loads(self.channel.recv(2**16))
                self.is_ready = True
        return self.process.poll() is None

    def suits(self, spec: Spec, memory_mb: int) -> bool:
        """Whether a sandbox would be the same as after a cold start."""
        env = {"OMP_NUM_THREADS": str(policy.thread_count(memory_mb)), **spec.env}
        changed = [name for name, value in env.items() if value != self._env.get(name)]
        if any(name in self._variables_read or _READ_AT_START.match(name) for name in changed):
            return False
        # The limit on one process is raised by what it inherits, and must stay below the one on the whole sandbox.
        return not (self.libraries and spec.has_packages) and self._size <= (memory_mb << 20) // 4

    def grants(self, network: bool) -> policy.Grants:
        """A cold start works these out while its Python starts. A warm one has no such wait, so they are kept."""
        grants = self._grants.get(network)
        if not (grants and grants.is_current()):
            grants = self._grants[network] = policy.Grants(network)
        return grants

    def fork(self, descriptors: Sequence[int]) -> None:
        """Ask for a supervisor, which answers on its own channel."""
        with _parents.lock:
            socket.send_fds(self.channel, [b"."], descriptors)

    def end(self) -> None:
        self.channel.close()
        self.process.kill()
        self.process.wait()
        with suppress(OSError):
            scratch.remove(self._root)  # It is still there only if the parent never got ready.


class _Parents:
    """This process's parent, and the one that is getting ready to take its place."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.imported: set[str] = set()
        self.current: Parent | None = None
        self.next: Parent | None = None
        self._served: object = None  # the circumstances of those two
        self._last_seen: object = None
        self._failed: list[str] | None = None  # the libraries with which a parent did not get ready

    def ready_one(self, launcher: str, memory_mb: int) -> Parent | None:
        now = _circumstances(launcher)
        is_repeat, self._last_seen = now == self._last_seen, now
        if now != self._served:
            if not is_repeat:
                return None
            self.end()
            self._served, self._failed = now, None
        self._review()
        wanted = [name for name in LIBRARIES if name in self.imported]
        if not self.next and wanted != self._failed and not (self.current and self.current.libraries == wanted):
            self.next = Parent(launcher, wanted, memory_mb)
        return self.current

    def _review(self) -> None:
        if self.next and not self.next.is_alive():
            self._failed = None if self.next.is_ready else self.next.libraries
            self.next.end()
            self.next = None
        is_replaced = self.next and self.next.is_ready
        if self.current and (is_replaced or not self.current.is_alive()):
            self.current.end()
            self.current = None
        if is_replaced:
            self.current, self.next = self.next, None

    def end(self) -> None:
        for parent in filter(None, (self.current, self.next)):
            parent.end()
        self.current = self.next = None


_parents = _Parents()


def parent_for(spec: Spec, memory_mb: int, launcher: str, default_memory_mb: int) -> Parent | None:
    """The parent to fork a sandbox from, or None for a cold start."""
    if sys.platform != "linux":
        return None
    with _parents.lock, suppress(OSError, BackendError):  # A cold start meets the same trouble, and explains it.
        parent = _parents.ready_one(launcher, default_memory_mb)
        return parent if parent and parent.suits(spec, memory_mb) else None
    return None


def note_imports(libraries: Iterable[str]) -> None:
    """A guest says that it has imported these. It can name nothing but `LIBRARIES`."""
    with _parents.lock:
        _parents.imported.update(LIBRARIES.keys() & libraries)


def give_up(parent: Parent) -> None:
    """For one that did not answer. The next start replaces it."""
    with _parents.lock:
        parent.process.kill()


def _circumstances(launcher: str) -> object:
    """Installing, upgrading or removing a package changes the time of the directory that holds it."""
    installed = [(path, os.stat(path).st_mtime_ns) for path in module_directories() if os.path.exists(path)]
    status, *limits = (Path("/proc/thread-self", name).read_text() for name in ("status", "limits", "cgroup"))
    inherited = _INHERITED.findall(status), limits, os.getpriority(os.PRIO_PROCESS, 0)
    return launcher, policy.python(), cache_directory(), installed, inherited


def _start_afresh() -> None:
    """In a fork of the host, which must neither use nor end the parents of the original."""
    global _parents
    for parent in filter(None, (_parents.current, _parents.next)):
        parent.channel.close()
        parent.process.returncode = 0
    _parents = _Parents()


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_start_afresh)
    atexit.register(lambda: _parents.end())
