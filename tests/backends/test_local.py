import asyncio
import errno
import os
import pickle
import platform
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
import venv
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import platformdirs
import psutil
import pytest

import sandbox_rlm
from sandbox_rlm import SandboxInterpreter
from sandbox_rlm.backends.base import Backend, BackendError, DiskFull, SandboxGone, Spec
from sandbox_rlm.backends.local import LocalBackend, disk, landlock, macos, policy, proof, sandbox
from sandbox_rlm.backends.local.plan import Plan
from sandbox_rlm.guest.worker import writers
from tests.backends import darwin
from tests.backends.kernels import NO_NAMESPACES, imitating_macos, patch_launcher, starting, supervisor_of
from tests.support import error_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these tests stand in for other kernels with seccomp")

# What the launcher runs first, to meet the kernel as it is elsewhere.
KERNELS = {
    "as it is": "",
    "no namespaces": NO_NAMESPACES,
    "no mounts": "seccomp.install(seccomp.always(seccomp.DENY, 'mount'))",
    "no private /proc": "from sandbox_rlm.backends.local import namespaces; namespaces.mount_proc = lambda: False",
    "first landlock": "landlock.version = lambda: 1",
    "first landlock, no namespaces": f"landlock.version = lambda: 1; {NO_NAMESPACES}",
}

PRELUDE = """
import os, signal, socket, subprocess, sys, time

def fails(action, *arguments):
    try:
        action(*arguments)
    except OSError:
        return True
    return False
"""

STRAYS = """
if os.fork() == 0:
    os.setsid()
    if os.fork():
        os._exit(0)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.makedirs("locked/inner")
    os.chmod("locked", 0)
    for _ in range(1200):
        os.mkdir("deep")
        os.chdir("deep")
    print("ready")
time.sleep(60)
"""

# A host in a process of its own. It imports nothing compiled, so any Python can run it.
HOST = f"""
import asyncio, gc, importlib.util, os, sys, time
for name in ("", ".backends"):
    path = {os.path.dirname(sandbox_rlm.__file__)!r} + name.replace(".", "/") + "/__init__.py"
    found = importlib.util.spec_from_file_location("sandbox_rlm" + name, path)
    sys.modules[found.name] = importlib.util.module_from_spec(found)
sys.path.append({os.path.dirname(platformdirs.__path__[0])!r})
import platformdirs
sys.path.pop()
from sandbox_rlm.backends.base import Spec
from sandbox_rlm.backends.local import LocalBackend

loop = asyncio.new_event_loop()
do = loop.run_until_complete
output = asyncio.Queue()
box = do(LocalBackend().create(Spec(None, False, {{}}, 60, {{}})))

def start(code):
    do(box.run(["-u", "-c", {PRELUDE!r} + code], output.put_nowait, output.put_nowait))
    return do(output.get()).decode().strip()
"""


@pytest.fixture(autouse=True)
def scratch(monkeypatch, tmp_path):
    """Where sandboxes are made. No test may leave anything in it.

    Unlike `tmp_path`, other users can reach it. That is made first, so that it does not land in here.
    """
    directory = Path(tempfile.mkdtemp())
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    yield directory
    directory.rmdir()


@pytest.fixture(autouse=True)
def starts(request, monkeypatch):
    with starting(monkeypatch, getattr(request, "param", "cold")) as starts:
        yield starts


cold_and_warm = pytest.mark.parametrize("starts", ["cold", "warm"], indirect=True)


@pytest.fixture
def before_launch(monkeypatch, tmp_path):
    return lambda code: patch_launcher(monkeypatch, tmp_path, code)


@pytest.fixture(params=KERNELS)
def kernel(request, before_launch, starts):
    before_launch(KERNELS[request.param])
    yield request.param
    assert all(starts) == (request.node.callspec.params["starts"] == "warm")


@pytest.fixture
def namespaces():
    if run("print(os.getpid())").out != b"1\n":
        pytest.skip("this machine denies user namespaces")


@pytest.fixture
def imitation(tmp_path):
    return imitating_macos(tmp_path)


@pytest.fixture
def secret(tmp_path):
    path = tmp_path / "secret"
    path.write_text("decoy")
    path.chmod(0o600)
    return path


class Guest:
    def __init__(self, box):
        self.box, self.out, self.err, self.outcome = box, bytearray(), bytearray(), None

    async def first_line(self):
        async with asyncio.timeout(30):
            while b"\n" not in self.out:
                assert not self.err
                await asyncio.sleep(0.005)
        return self.out.decode().splitlines()[0]


def spec(template=None, network=False, env=None):
    return Spec(template, network, env or {}, lease=60, tags={})


@asynccontextmanager
async def started(code, memory_mb=None, scratch_mb=None, **options):
    guest = Guest(await LocalBackend(memory_mb=memory_mb, scratch_mb=scratch_mb).create(spec(**options)))
    try:
        arguments = ["-u", "-X", "utf8", "-c", PRELUDE + textwrap.dedent(code)]
        await guest.box.run(arguments, guest.out.extend, guest.err.extend)
        yield guest
    finally:
        await guest.box.close()


def run(code, **options):
    async def main():
        async with started(code, **options) as guest, asyncio.timeout(120):
            guest.outcome = await guest.box.wait()
        return guest

    return asyncio.run(main())


def check(code, **options):
    guest = run(code, **options)
    assert guest.outcome == "exit status 0", guest.err.decode()
    return guest.out.decode()


def host(code, scratch, python=sys.executable, env=None, **options):
    env = {"TMPDIR": str(scratch), "SANDBOX_RLM_CACHE": os.environ["SANDBOX_RLM_CACHE"], **(env or {})}
    return subprocess.Popen([python, "-u", "-c", HOST + code], env=env, stdout=subprocess.PIPE, text=True, **options)


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def supervisor_in(scratch):
    (root,) = scratch.iterdir()
    return supervisor_of(root.name)


class TestSettings:
    def test_it_is_a_plain_value(self):
        backend = LocalBackend(memory_mb=512)
        assert isinstance(backend, Backend)
        assert pickle.loads(pickle.dumps(backend)) == backend
        assert repr(backend) == "LocalBackend(memory_mb=512, scratch_mb=None)"
        assert backend.name == "local"

    @pytest.mark.parametrize("memory_mb", [0, -1, 63, 2**40, True, 512.0, "512"])
    def test_a_bad_cap_fails_at_once(self, memory_mb):
        with pytest.raises((TypeError, ValueError), match="memory_mb"):
            LocalBackend(memory_mb=memory_mb)

    @pytest.mark.parametrize("scratch_mb", [0, 7, 2**40, True, "512"])
    def test_a_bad_cap_on_files_fails_at_once(self, scratch_mb):
        with pytest.raises((TypeError, ValueError), match="scratch_mb"):
            LocalBackend(scratch_mb=scratch_mb)

    def test_a_template_is_an_error(self):
        with pytest.raises(BackendError, match="template"):
            run("", template="base")

    def test_shared_memory_is_no_place_for_a_sandbox(self, monkeypatch):
        monkeypatch.setattr(tempfile, "tempdir", "/dev/shm")
        with pytest.raises(BackendError, match="TMPDIR"):
            run("")

    def test_windows_is_refused(self, monkeypatch):
        with (
            asyncio.Runner() as runner,
            monkeypatch.context() as patch,
            pytest.raises(BackendError, match=r"WSL 2.*docker"),
        ):
            runner.get_loop()
            patch.setattr(sys, "platform", "win32")
            runner.run(LocalBackend().create(spec()))


@cold_and_warm
class TestProcess:
    @pytest.mark.parametrize(
        ("code", "outcome"),
        [("sys.exit(3)", "exit status 3"), ("import ctypes; ctypes.string_at(0)", "killed by SIGSEGV")],
    )
    def test_wait_follows_the_last_output_though_a_child_holds_the_pipes(self, kernel, code, outcome):
        guest = run(f"subprocess.Popen(['sleep', '600']); print('x' * 300_000); print('e', file=sys.stderr); {code}")
        assert (guest.outcome, len(guest.out), guest.err) == (outcome, 300_001, b"e\n")

    def test_a_long_script_runs(self):
        assert check(f"print(len('{'x' * 120_000}'))") == "120000\n"

    def test_send_waits_for_the_reader(self):
        async def main():
            code = """
                print(os.environ["TMPDIR"])
                while not os.path.exists(os.environ["TMPDIR"] + "/go"):
                    time.sleep(0.005)
                assert sys.stdin.buffer.read(2**22) == bytes(range(256)) * 2**14
            """
            async with started(code) as guest:
                sending = asyncio.create_task(guest.box.send(bytes(range(256)) * 2**14))
                directory = await guest.first_line()
                assert not sending.done()
                await guest.box.upload(f"{directory}/go", b"")
                await sending
                assert await guest.box.wait() == "exit status 0"

        asyncio.run(main())

    @pytest.mark.parametrize("code", ["print()", "print(); time.sleep(60)"])
    def test_a_blocked_send_ends_with_the_sandbox(self, code):
        async def main():
            async with started(code) as guest:
                sending = asyncio.create_task(guest.box.send(bytes(2**22)))
                await guest.first_line()
            await asyncio.wait_for(sending, 30)
            with pytest.raises(SandboxGone):
                await guest.box.send(b"late")

        asyncio.run(main())

    def test_the_environment_is_only_what_was_chosen(self, monkeypatch):
        monkeypatch.setenv("DECOY_KEY", "decoy")
        code = """
            assert "DECOY_KEY" not in os.environ and os.environ["CHOSEN"] == "é"
            assert os.environ["PATH"].startswith(os.path.dirname(sys.executable) + ":")
            assert os.listdir() == [] and os.path.basename(os.getcwd()) == "work"
            assert len({os.getcwd(), os.environ["HOME"], os.environ["TMPDIR"]}) == 3
            assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
            assert all(fails(os.fstat, descriptor) for descriptor in range(3, 256))
        """
        check(code, env={"CHOSEN": "é"})

    def test_chosen_variables_reach_nothing_unconfined(self, tmp_path):
        check("", env={"LD_DEBUG": "libs", "LD_DEBUG_OUTPUT": str(tmp_path / "loader")})
        assert not list(tmp_path.iterdir())

    def test_ordinary_python_works(self, kernel):
        check("""
            import _bisect, asyncio, getpass, mimetypes, multiprocessing, shutil, sqlite3, ssl, tarfile, zoneinfo
            sqlite3.connect("db").execute("create table t (x)")
            assert subprocess.check_output("echo hi | cat > /dev/stdout", shell=True) == b"hi\\n"
            asyncio.run(asyncio.to_thread(ssl.create_default_context))
            zoneinfo.ZoneInfo("Europe/Paris"), mimetypes.guess_type("a.csv"), getpass.getuser()
            with multiprocessing.get_context("fork").Pool(2) as pool:
                assert pool.map(abs, [-1, -2]) == [1, 2]
            with tarfile.open("a.tar", "w") as archive:
                archive.add(shutil.copy2("db", "copy"), filter=lambda info: setattr(info, "uid", 4321) or info)
            tarfile.open("a.tar", errorlevel=2).extractall(os.environ["TMPDIR"])
            if hasattr(_bisect, "__file__"):
                shutil.copy2(_bisect.__file__, os.environ["TMPDIR"])
                sys.path.insert(0, os.environ["TMPDIR"])
                del sys.modules["_bisect"]
                assert __import__("_bisect").__file__.startswith(os.environ["TMPDIR"])
            child = subprocess.Popen(["sleep", "60"], process_group=0)
            os.killpg(child.pid, signal.SIGINT)
            assert child.wait() == -signal.SIGINT
        """)

    @pytest.mark.parametrize("method", ["fork", "spawn"])
    def test_pools_locks_and_shared_memory_work(self, before_launch, method):
        before_launch(NO_NAMESPACES)
        script = f"""
            import multiprocessing
            from concurrent.futures import ProcessPoolExecutor
            from multiprocessing.shared_memory import SharedMemory

            def add(total, name):
                memory = SharedMemory(name)
                with total.get_lock():
                    total.value += memory.buf[0]

            if __name__ == "__main__":
                context = multiprocessing.get_context({method!r})
                with ProcessPoolExecutor(2, context) as pool:
                    assert list(pool.map(abs, [-1, -2])) == [1, 2]
                total, memory = context.Value("i", 2), SharedMemory(create=True, size=8)
                memory.buf[0] = 40
                child = context.Process(target=add, args=[total, memory.name])
                child.start(), child.join(), memory.unlink()
                print(total.value)
        """
        code = f"print({textwrap.dedent(script)!r}, file=open('a.py', 'w'), flush=True); os.system('python a.py')"
        guest = run(code)
        assert (guest.out, guest.err) == (b"42\n", b"")

    def test_modes_and_times_change_in_scratch(self, kernel):
        check("""
            with open("script", "w") as file:
                file.write("#!/bin/sh\\n")
                file.flush(), os.fchmod(file.fileno(), 0o640), os.utime(file.fileno(), (1, 2))
            assert (os.stat("script").st_mode & 0o777, os.stat("script").st_mtime) == (0o640, 2)
            os.symlink("script", "link"), os.chmod("link", 0o755), os.utime("link", (3, 4), follow_symlinks=False)
            subprocess.run("./script", check=True)
            assert (os.stat("link").st_mtime, os.lstat("link").st_mtime) == (2, 4)
            os.utime("work/script", dir_fd=os.open("..", os.O_RDONLY))
            assert os.stat("script").st_mtime > 2
            assert fails(os.chmod, "missing", 0) and fails(os.chmod, "", 0) and fails(os.fchmod, 99, 0)
        """)

    def test_chmod_fails_where_nobody_can_answer_it(self, before_launch):
        before_launch(f"{NO_NAMESPACES}; seccomp.listen(seccomp.always(seccomp.ASK_LISTENER, 'add_key'))")
        check("open('a', 'w'); assert fails(os.chmod, 'a', 0o755)")

    def test_namespaces_give_a_root_that_holds_only_what_is_granted(self, namespaces, secret):
        names = [f"{directory}/decoy-{os.getpid()}" for directory in ("/dev/shm", "/tmp", "/var/tmp")]
        check(f"""
            for name in {names!r}:
                open(name, "w").close()
            assert not any(map(os.path.exists, [{str(secret)!r}, {__file__!r}, "/etc/shadow", "../../plan"]))
            assert fails(os.listdir, "../..") and fails(os.chmod, "../..", 0o700)
            assert os.listdir("/dev/pts") == ["ptmx"] and fails(os.mkdir, "/new") and fails(os.chroot, ".")
            assert fails(os.stat, "/proc/1/cwd/plan") and fails(os.stat, "/../plan")
            if not fails(os.listdir, "/proc"):
                assert sorted(filter(str.isdigit, os.listdir("/proc"))) == ["1"]
        """)
        assert not any(map(os.path.exists, names))


@cold_and_warm
class TestConfinement:
    def test_outside_files_stay_unread_and_unchanged(self, kernel, secret):
        before = secret.stat()
        check(f"""
            secret = {str(secret)!r}
            os.symlink(secret, "link")
            assert fails(open, secret) and fails(open, "link") and fails(open, secret, "a")
            assert fails(os.listdir, os.path.dirname(secret)) and fails(open, secret + ".new", "w")
            assert fails(os.link, secret, "hard") and fails(os.rename, secret, "moved") and fails(os.unlink, secret)
            assert fails(os.truncate, secret, 0) and fails(os.open, secret, os.O_ACCMODE | os.O_TRUNC)
            assert fails(open, {__file__!r}) and fails(open, "../../plan")
            for path in (secret, "link"):
                assert fails(os.chmod, path, 0o777) and fails(os.utime, path, (0, 0))
                assert fails(os.setxattr, path, "user.mark", b"x")
            fails(os.chown, secret, 1, 1)
        """)
        assert secret.stat().st_ctime_ns == before.st_ctime_ns
        assert secret.read_text() == "decoy"

    def test_settings_that_can_hold_credentials_are_not_granted(self):
        names = "gitconfig pip.conf npmrc shadow maven/settings.xml ssh ssl/private apt java-17-openjdk/management"
        grants = policy.Grants(network=True)
        assert not [name for name in names.split() if grants.covers(f"/etc/{name}")]

    def test_of_the_cache_a_guest_reads_only_its_own_parts(self, kernel, tmp_path, monkeypatch):
        monkeypatch.setenv("SANDBOX_RLM_CACHE", str(tmp_path))
        (other := tmp_path / "shared/sandbox-other/module.py").parent.mkdir(parents=True)
        other.touch()
        check(f"""
            bytecode = os.environ["SANDBOX_RLM_BYTECODE"]
            assert os.listdir(bytecode) == [] and fails(os.mkdir, bytecode + "/new")
            assert fails(open, {str(other)!r}) and fails(open, "{tmp_path}/launch.py")
        """)
        assert list(tmp_path.glob("shared/sandbox-*")) == [other.parent]

    def test_a_sandbox_starts_though_the_cache_cannot_be_written(self, kernel, secret, monkeypatch):
        monkeypatch.setenv("SANDBOX_RLM_CACHE", str(secret))
        check("assert os.listdir('../../layers') == [] and fails(os.mkdir, '../../layers/new')")

    def test_dev_shm_is_shared_with_nobody(self, kernel):
        with tempfile.NamedTemporaryFile(dir="/dev/shm", prefix="decoy-") as decoy:
            name = os.path.basename(decoy.name)
            code = f"""
                from multiprocessing.shared_memory import SharedMemory
                assert fails(open, {decoy.name!r}) and fails(SharedMemory, {name!r})
                assert fails(os.unlink, {decoy.name!r}) and fails(os.link, {decoy.name!r}, "{decoy.name}-link")
                assert fails(open, "{decoy.name}-plain") and fails(SharedMemory, "{name}-left")
                fails(open, "{decoy.name}-plain", "w")
                os.open("{decoy.name}-left", os.O_RDWR | os.O_CREAT | os.O_EXCL)
                assert fails(os.open, "/dev/shm/../plan", os.O_NOFOLLOW)
            """
            check(code), check(code)
            assert [path.name for path in Path("/dev/shm").glob(f"{name}*")] == [name]

    def test_installed_packages_are_read_only(self, kernel, tmp_path, monkeypatch):
        module = tmp_path / "site-packages" / "module.py"
        module.parent.mkdir()
        module.write_text("decoy")
        monkeypatch.syspath_prepend(module.parent)
        check(f"""
            module = {str(module)!r}
            assert open(module).read() == "decoy"
            assert fails(open, module, "a") and fails(os.open, module, os.O_RDONLY | os.O_TRUNC)
            assert fails(os.fchmod, os.open(module, os.O_RDONLY), 0o777)
        """)
        assert module.read_text() == "decoy"

    @pytest.mark.parametrize("network", [False, True])
    def test_sockets(self, kernel, network, tmp_path):
        with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX) as unix:
            unix.bind(f"\0{tmp_path.name}-{os.getpid()}")
            unix.listen()
            code = f"""
                assert fails(socket.create_connection, ("localhost", {tcp.getsockname()[1]})) != {network}
                assert fails(socket.socket, socket.AF_INET, socket.SOCK_DGRAM) != {network}
                assert fails(lambda: socket.socket(socket.AF_UNIX).connect({unix.getsockname()!r}))
                assert fails(socket.socketpair, socket.AF_UNIX, socket.SOCK_DGRAM)
            """
            check(code, network=network)

    def test_outside_processes_are_out_of_reach(self, kernel):
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"DECOY_KEY": "decoy"}) as decoy:
            check(f"""
                import resource
                assert fails(lambda: open("/proc/{decoy.pid}/environ").read())
                assert fails(resource.prlimit, {decoy.pid}, resource.RLIMIT_NOFILE, (1, 1))
                assert fails(os.setpriority, os.PRIO_PROCESS, {decoy.pid}, 19)
                assert fails(os.kill, {os.getpid()}, 0)
                assert fails(os.kill, {decoy.pid}, 0) or {kernel == "first landlock, no namespaces"}
            """)

    @pytest.mark.parametrize(
        ("fault", "reason"),
        [
            ("seccomp.install(seccomp.always(seccomp.ABSENT, 'landlock_create_ruleset'))", "Landlock is not available"),
            ("seccomp.install(seccomp.always(seccomp.PRETEND, 'landlock_restrict_self'))", "could still read a file"),
            ("seccomp.install(seccomp.always(seccomp.DENY, 'seccomp'))", "seccomp"),
            ("seccomp.install(seccomp.always(seccomp.PRETEND, 'seccomp'))", "could still reach a unix socket"),
            (f"{NO_NAMESPACES}; basic = syscalls.basic; syscalls.basic = lambda _: basic(True)", "reach the network"),
            (
                f"{NO_NAMESPACES}; grant = landlock._grant; "
                "landlock._grant = lambda *rule: rule[1].endswith('/guest') or grant(*rule)",
                "grants do not hold on the file system",
            ),
        ],
    )
    def test_it_refuses_when_a_required_layer_fails(self, before_launch, fault, reason):
        before_launch(fault)
        guest = run("print('ran')")
        assert (guest.outcome, guest.out) == ("exit status 125", b"")
        assert reason in guest.err.decode()
        assert 'backend="docker"' in guest.err.decode() and 'backend="e2b"' in guest.err.decode()

    @pytest.mark.parametrize(
        ("release", "code", "cause"),
        [
            ("4.19.0-gvisor", errno.ENOSYS, "this is gVisor"),
            ("5.14.0-427.el9.x86_64", errno.ENOSYS, "from RHEL 9.6"),
            ("5.4.0-generic", errno.ENOSYS, "Linux 5.13 or later, and this is 5.4"),
            ("6.10.14-linuxkit", errno.ENOSYS, "built without it"),
            ("6.8.0", errno.EOPNOTSUPP, "lsm="),
            ("6.8.0", errno.EPERM, "forbids"),
        ],
    )
    def test_a_kernel_without_landlock_is_named(self, monkeypatch, release, code, cause):
        def fail(*_):
            raise OSError(code, os.strerror(code))

        monkeypatch.setattr(landlock, "call", fail)
        monkeypatch.setattr(os, "uname", lambda: ("Linux", "", release, "", platform.machine()))
        with pytest.raises(BackendError, match=f"{cause}.*docker"):
            run("")


@cold_and_warm
class TestInstallations:
    def test_a_venv_in_the_project_is_readable_and_the_project_is_not(self, scratch, secret):
        project = secret.parent
        venv.create(project / ".venv", symlinks=True)
        (packages,) = project.glob(".venv/lib/*/site-packages")
        (packages / "installed.py").touch()
        (packages / "editable.pth").write_text(str(project))
        code = f"import installed; print(fails(open, {str(secret)!r}))"
        with host(f"print(start({code!r})); do(box.close())", scratch, project / ".venv/bin/python", cwd=project) as it:
            assert it.stdout.read() == "True\n"

    def test_a_python_that_was_started_by_a_relative_path_runs(self, scratch, tmp_path):
        venv.create(tmp_path / ".venv", symlinks=True)
        (tmp_path / "app").mkdir()
        code = "print(start('print(sys.prefix)')); do(box.close())"
        with host(code, scratch, "../.venv/bin/python", cwd=tmp_path / "app") as process:
            assert process.stdout.read() == f"{tmp_path}/.venv\n"

    def test_an_environment_gives_its_libraries_and_programs_and_nothing_else(self, kernel, monkeypatch, tmp_path):
        prefix = tmp_path / "environment"
        given = ["bin/tool", "lib/libtool.so", "include/tool.h", "share/tool/data", "ssl/cacert.pem"]
        names = """
            bin/activate bin/activate.fish bin/postactivate bin/.env pip.conf .condarc conda-meta/state
            etc/conda/activate.d/keys.sh src/checkout/.git/config envs/other/lib/private.py ssl/private/key.pem
        """
        withheld = names.split()
        for name in given + withheld:
            (prefix / name).parent.mkdir(parents=True, exist_ok=True)
            (prefix / name).write_text("#!/bin/sh\necho ran")
        for name in ("bin/tool", "bin/postactivate"):
            (prefix / name).chmod(0o755)
        (prefix / "bin/same").symlink_to("tool")
        monkeypatch.setattr(sys, "exec_prefix", str(prefix))
        monkeypatch.setenv("PATH", f"{prefix}/bin", prepend=":")
        check(f"""
            assert [name for name in {given + withheld} if not fails(open, f"{prefix}/{{name}}")] == {given}
            assert subprocess.getoutput("tool; same") == "ran\\nran"
        """)

    def test_an_environment_under_usr_is_not_granted_as_a_part_of_the_system(self, monkeypatch, tmp_path):
        for name in ("other/file", "venv/lib/file", "venv/pyvenv.cfg", "venv/pip.conf"):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
        contains = policy._contains
        monkeypatch.setattr(
            policy, "_contains", lambda tree, path: contains(tmp_path.as_posix() if tree == "/usr" else tree, path)
        )
        monkeypatch.setattr(policy, "_SYSTEM", f"{policy._SYSTEM} {tmp_path}")
        monkeypatch.setattr(sys, "exec_prefix", f"{tmp_path}/venv")
        covers = policy.Grants(network=False).covers
        assert covers(tmp_path / "other/file") and covers(tmp_path / "venv/lib/file")
        assert not covers(tmp_path / "venv/pip.conf") and not covers("/usr/local/pip.conf")

    def test_user_site_packages_are_importable(self, scratch, tmp_path):
        packages = tmp_path / ".local/lib/python{}.{}/site-packages".format(*sys.version_info)
        packages.mkdir(parents=True)
        (packages / "mine.py").write_text("print('imported')")
        code = "print(start('import mine')); do(box.close())"
        with host(code, scratch, sys._base_executable, env={"HOME": str(tmp_path)}) as process:
            assert process.stdout.read() == "imported\n"

    @pytest.mark.parametrize("role", ["home", "working"])
    def test_a_prefix_that_holds_private_files_is_refused(self, monkeypatch, tmp_path, role):
        monkeypatch.setattr(sys, "prefix", str(tmp_path))
        monkeypatch.setenv("HOME", str(tmp_path / "me")) if role == "home" else monkeypatch.chdir(tmp_path)
        with pytest.raises(BackendError, match=f"would expose the {role} directory"):
            run("")

    @pytest.mark.parametrize("directory", ["/", "/usr", "/usr/bin"])
    def test_a_system_directory_is_no_project(self, monkeypatch, directory):
        monkeypatch.chdir(directory)
        check("subprocess.run('true', check=True)")

    def test_a_project_under_a_system_directory_is_cut_out(self, monkeypatch, tmp_path):
        for name in ("app/.git", "app/tests", "lib"):
            (tmp_path / name).mkdir(parents=True)
        (tmp_path / "alias").symlink_to("app")
        monkeypatch.setattr(policy, "_SYSTEM", f"{policy._SYSTEM} {tmp_path}")
        monkeypatch.chdir(tmp_path / "app/tests")
        check(f"os.chdir({str(tmp_path)!r}); os.listdir('lib'); assert fails(os.listdir, 'app')")


class TestMacos:
    def test_the_launcher_runs_under_an_imitation(self, before_launch, imitation, secret):
        before_launch(imitation)
        code = f"""
            assert fails(open, {str(secret)!r}) and os.listdir() == []
            hoarder = subprocess.run([sys.executable, "-c", "held = b'x' * 2**27; input()"])
            assert hoarder.returncode == -signal.SIGKILL
            print(subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
            sys.exit(3)
        """
        guest = run(code, memory_mb=64)
        assert guest.outcome == "exit status 3", guest.err.decode()
        with suppress(psutil.NoSuchProcess):
            stray = psutil.Process(int(guest.out))
            eventually(lambda: not alive(stray))

    @pytest.mark.parametrize("edit", [("(deny process-info*)", ""), ('"kern.os"', '"kern."')])
    def test_a_profile_that_exposes_environments_is_refused(self, before_launch, imitation, edit):
        module = f"sys.modules[{macos.__name__!r}]"
        before_launch(f"{imitation}; {module}._PROFILE = {module}._PROFILE.replace(*{edit!r})")
        guest = run("print('ran')")
        assert (guest.outcome, guest.out) == ("exit status 125", b"")
        assert b"the environment of other processes" in guest.err

    def test_matplotlib_is_kept_from_the_screen(self, monkeypatch):
        grants = policy.Grants(network=False)
        monkeypatch.setattr(sys, "platform", "darwin")
        assert policy.guest_environment("/guest", 64, grants, {})["MPLBACKEND"] == "agg"

    def test_a_child_that_is_still_writing_is_found(self, monkeypatch, tmp_path):
        with (tmp_path / "report").open("w") as file, monkeypatch.context() as patches:
            with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=file):
                darwin.imitate_in_guest(patches)
                assert writers.has_background_work()
                assert writers.is_open_elsewhere(file.name, is_likely=True)
            assert not writers.is_open_elsewhere(file.name, is_likely=True)
            assert not writers.is_open_elsewhere(f"{tmp_path}/gone", is_likely=True)

    def test_the_selected_xcode_is_readable(self, monkeypatch, tmp_path):
        links = {tmp_path / "selected": "Xcode-beta.app/Contents/Developer", tmp_path / "odd": "private/Developer"}
        for link, target in links.items():
            (tmp_path / target).mkdir(parents=True)
            link.symlink_to(target)
        monkeypatch.setattr(policy, "_XCODE_LINKS", list(links))
        monkeypatch.setattr(sys, "platform", "darwin")
        granted = [path for path in policy._system_paths(network=False) if path.startswith(str(tmp_path))]
        assert granted == [f"{tmp_path}/Xcode-beta.app/Contents"]

    def test_paths_stay_out_of_the_profile(self):
        plan = Plan("/root of it", [], {}, ['/odd") (allow default'], {}, False, memory=1, scratch=1, layers="")
        _, profile, *parameters = macos.profile_arguments(plan)
        assert 'READABLE_0=/odd") (allow default' in parameters
        assert "allow default" not in profile and "network" not in profile
        assert profile.count("(") == profile.count(")")

    def test_the_proof_runs_alone_and_refuses_when_unconfined(self, tmp_path):
        Plan(str(tmp_path), ["/bin/echo", "ran"], {}, [], {}, False, memory=1, scratch=1, layers="").save()
        (tmp_path / "canary").touch()
        command = [sys.executable, "-I", "-S", "-c", Path(proof.__file__).read_text(), tmp_path, "0"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert (done.returncode, done.stdout) == (125, "")
        assert "could still read a file" in done.stderr


@cold_and_warm
class TestUpload:
    def test_it_never_writes_through_what_the_guest_planted(self, secret):
        async def main():
            code = f"""
                os.chdir(os.environ["TMPDIR"])
                os.symlink({str(secret)!r}, "link"), os.symlink({str(secret.parent)!r}, "out"), os.mkfifo("fifo")
                print(os.getcwd())
                input()
                assert [open(name).read() for name in ("link", "fifo", "hard", "a/b/c")] == ["new"] * 4
            """
            async with started(code) as guest:
                directory = await guest.first_line()
                os.link(secret, f"{guest.box._root}/guest/tmp/hard")
                for path in (f"{directory}/out/secret", f"{directory}/fifo/x", f"{directory}/../../x", str(secret)):
                    with pytest.raises(BackendError):
                        await guest.box.upload(path, b"new")
                for name in ("link", "fifo", "hard", "a/b/c"):
                    await guest.box.upload(f"{directory}/{name}", b"new")
                await guest.box.send(b"\n")
                assert await guest.box.wait() == "exit status 0", guest.err

        asyncio.run(main())
        assert secret.read_text() == "decoy"

    def test_a_full_disk_is_told_apart(self, monkeypatch):
        monkeypatch.setattr(sandbox.scratch, "write_file", lambda *_: Path("/dev/full").write_bytes(b"x"))

        async def main():
            async with started("input()") as guest:
                await guest.box.upload("/anywhere", b"x")

        with pytest.raises(DiskFull, match="No space"):
            asyncio.run(main())


@cold_and_warm
class TestMemory:
    def test_allocating_past_the_cap_is_a_memory_error(self):
        code = """
            def grow(rows):
                while len(rows) < 400:
                    rows.append(bytearray(2**20))
            for attempt in (lambda: bytearray(10**12), lambda: grow([])):
                try:
                    attempt()
                except MemoryError:
                    print("refused")
        """
        assert check(code, memory_mb=128) == "refused\nrefused\n"

    def test_children_that_pass_the_cap_together_are_killed_and_the_first_process_lives(self, kernel, monkeypatch):
        # A small cap lowers the number of threads, and that would make every start cold.
        monkeypatch.setattr(policy, "thread_count", lambda memory_mb: 1)
        code = """
            import mmap
            for _ in range(4):
                if os.fork() == 0:
                    os.setsid()
                    shared = mmap.mmap(-1, 2**26)
                    shared[::4096] = bytes(2**14)
                    time.sleep(30)
                    os._exit(0)
            assert [os.wait()[1] for _ in range(4)] == [signal.SIGKILL] * 4
            subprocess.run("true", check=True)
        """
        check(code, memory_mb=128)

    def test_the_sandbox_ends_if_the_first_process_alone_is_over(self):
        code = "import mmap; shared = mmap.mmap(-1, 2**27); shared[::4096] = bytes(2**15); time.sleep(30)"
        assert "more than 64 MiB" in run(code, memory_mb=64).outcome

    def test_pages_shared_by_forks_count_once(self):
        check("held = b'x' * 2**26; os.fork(), os.fork(); time.sleep(0.7)", memory_mb=128)

    def test_threads_and_the_scientific_stack_fit_the_default(self):
        check("""
            import threading, matplotlib.pyplot, numpy, pandas
            barrier = threading.Barrier(65)
            for _ in range(64):
                threading.Thread(target=barrier.wait).start()
            pandas.DataFrame(numpy.ones((300, 300)) @ numpy.ones((300, 3))).plot().figure.savefig("plot.png")
            barrier.wait()
        """)


@cold_and_warm
class TestDisk:
    """The loops have ends, so that a cap which fails cannot fill this machine's disk."""

    CHUNKS = textwrap.dedent("""
        import os, subprocess, tempfile, time
        chunks = lambda: (time.sleep(0.002) or bytes(2**20) for _ in range(400))
    """)

    @pytest.fixture(params=["namespaces", "no namespaces", "macOS"])
    def small(self, request, before_launch, imitation):
        before_launch({"namespaces": "", "no namespaces": NO_NAMESPACES, "macOS": imitation}[request.param])
        with SandboxInterpreter(backend=LocalBackend(scratch_mb=16)) as box:
            box(self.CHUNKS)
            box("kept = 42")
            yield box

    def goes_on(self, box):
        code = "os.system('rm -rf big*'); open('after', 'wb').write(bytes(2**23)), kept, os.remove('after')"
        assert box(code) == (2**23, 42, None)

    def test_one_file_stops_at_the_cap(self, small):
        error = error_of(small, "with open('big', 'wb') as file: file.writelines(chunks())")
        assert "File too large" in error and "16 MiB" in error and "scratch_mb" in error
        assert small("os.path.getsize('big')") <= 2**24
        self.goes_on(small)

    def test_many_files_stop_near_the_cap(self, small):
        error = error_of(small, "for n, chunk in enumerate(chunks()): open(f'big{n}', 'wb').write(chunk)")
        assert "No space left" in error and "scratch_mb" in error
        self.goes_on(small)

    def test_code_that_ignores_the_error_is_killed(self, small):
        code = """
            import signal; signal.signal(signal.SIGUSR1, signal.SIG_IGN)
            for n, chunk in enumerate(chunks()): open(f'big{n}', 'wb').write(chunk)
        """
        assert "no room left for files" in error_of(small, textwrap.dedent(code))
        small("import os")
        self.goes_on(small)

    @pytest.mark.parametrize(
        "code",
        [
            "held = []\nfor chunk in chunks(): held.append(tempfile.TemporaryFile()); held[-1].write(chunk)",
            "subprocess.run('for n in $(seq 400); do head -c 1M /dev/zero > $HOME/$n; done', shell=True, check=True)",
            "for n in range(100_000): open(str(n), 'w').close()",
        ],
        ids=["unnamed files", "another program", "empty files"],
    )
    def test_other_ways_to_take_room_count(self, code):
        with SandboxInterpreter(backend=LocalBackend(scratch_mb=16)) as box:
            box(self.CHUNKS)
            assert "scratch_mb" in error_of(box, code)

    def test_room_cannot_be_taken_all_at_once(self):
        code = """
            import ctypes
            file = os.open("big", os.O_WRONLY | os.O_CREAT)
            keep_size, size = 1, ctypes.c_long(2**26)
            assert ctypes.CDLL(None).fallocate(file, keep_size, ctypes.c_long(0), size) == -1
            os.posix_fallocate(file, 0, 2**20)
            assert os.stat("big").st_size == 2**20
        """
        check(code, scratch_mb=16)

    def test_an_upload_past_the_cap_is_refused_until_files_are_deleted(self):
        async def main():
            async with started("print(os.getcwd()); input()", scratch_mb=10) as guest:
                directory = await guest.first_line()
                for name in "ab":
                    await guest.box.upload(f"{directory}/{name}", bytes(2**22))
                with pytest.raises(DiskFull, match="scratch_mb"):
                    await guest.box.upload(f"{directory}/c", bytes(2**22))
                os.remove(f"{guest.box._root}/guest/work/a")
                await guest.box.upload(f"{directory}/c", bytes(2**22))

        asyncio.run(main())

    def test_the_host_reads_a_guests_files_in_place_but_follows_none_of_its_links(self, tmp_path):
        (tmp_path / "key").write_text("the host's")
        with SandboxInterpreter(backend="local") as box:
            box(
                f"import os; os.symlink('{tmp_path}', 'folder'); os.symlink('{tmp_path}/key', 'key'); os.mkfifo('pipe')"
            )
            box("os.mkdir('own'); open('own/file', 'w').write('0123'); os.symlink('own', 'inner')")
            sandbox = box._session._repl.connection.sandbox
            assert sandbox.read_in_place([("own/file", 1, 2), ("own/file", 3, 2**40)]) == [b"12", b"3"]
            for path in ("folder/key", "key", "pipe", "own", "../../plan", f"{tmp_path}/key", "inner/file"):
                assert sandbox.read_in_place([(path, 0, 100)]) is None, path
            assert box.read_file("inner/file") == b"0123"
            for path in ("folder/key", "key", "pipe"):
                with pytest.raises(OSError):
                    box.read_file(path)

    @pytest.fixture
    def small_disk(self, monkeypatch, tmp_path):
        """A disk of 64 MiB that holds only `tmp_path`. Gives a function that writes so many MiB there."""

        def status(_):
            free = 2**26 - sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
            return os.statvfs_result((1, 1, 2**26, free, free, 0, 0, 0, 0, 255))

        monkeypatch.setattr(os, "statvfs", status)
        (tmp_path / "root").mkdir()
        return lambda size, place="root": (tmp_path / place / os.urandom(8).hex()).write_bytes(b"x" * (size << 20))

    def test_a_guest_is_warned_then_killed_then_ended_before_the_disk_is_full(self, small_disk, tmp_path):
        watch, verdicts = disk.Watch(f"{tmp_path}/root", cap=2**40), []
        assert watch.meter.room == 2**25
        while disk.END not in verdicts:
            small_disk(2)
            verdicts.append(watch.judge(0) if watch.meter.look() else disk.CARRY_ON)
        assert verdicts.index(disk.WARN) == 15 < verdicts.index(disk.KILL) and watch.meter.free > 0

    def test_a_guest_is_not_blamed_for_what_others_write(self, small_disk, tmp_path):
        watch = disk.Watch(f"{tmp_path}/root", cap=2**40)
        small_disk(60, place=".")
        assert watch.meter.look() and watch.judge(0) == disk.CARRY_ON

    def test_files_that_cannot_be_listed_count(self, small_disk, tmp_path, monkeypatch):
        meter = disk.Meter(f"{tmp_path}/root", cap=2**23)
        small_disk(8)
        monkeypatch.setattr(disk, "_add_up", lambda *_, **__: (0, False))
        assert not meter.take(1)


@cold_and_warm
class TestLifetime:
    def test_a_slow_deletion_is_no_failure(self, scratch, monkeypatch, caplog):
        monkeypatch.setattr("sandbox_rlm.lifecycle.manager._CLOSE_SECONDS", 0)
        with SandboxInterpreter(backend="local") as box:
            box("for n in range(100): open(str(n), 'w').close()")
        assert not any(scratch.iterdir()) and not caplog.records

    def test_close_ends_every_process(self, kernel, scratch):
        async def main():
            async with started(STRAYS) as guest:
                await guest.first_line()
                supervisor = supervisor_in(scratch)
                return [supervisor, *supervisor.children(recursive=True)]

        processes = asyncio.run(main())
        assert len(processes) >= 4
        assert not any(process.is_running() for process in processes)

    def test_an_orphan_that_ends_leaves_no_zombie(self, kernel):
        code = """
import os, time
orphan, deadline = int(os.popen("sleep 0.1 >/dev/null & echo $!").read()), time.monotonic() + 20
while time.monotonic() < deadline:
    os.kill(orphan, 0)
    time.sleep(0.01)
"""
        with SandboxInterpreter(backend="local") as box:
            assert "ProcessLookupError" in error_of(box, code)

    def test_close_without_run_leaks_nothing(self):
        async def main():
            await (await LocalBackend().create(spec())).close()  # a warm parent keeps its channel
            before = psutil.Process().num_fds()
            await (await LocalBackend().create(spec())).close()
            assert psutil.Process().num_fds() == before

        asyncio.run(main())

    def test_running_out_of_descriptors_is_named_and_leaks_nothing(self, scratch):
        code = """
import resource
from sandbox_rlm.backends.local import warm
do(box.close())
before = os.listdir("/proc/self/fd")
for limit in range(len(before), len(before) + 11):
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, 64))
    try:
        do(do(LocalBackend().create(Spec(None, False, {}, 60, {}))).close())
    except Exception as error:
        assert f"limit of {limit} open files" in str(error) and "ulimit -n" in str(error), error
        print("refused")
    warm._parents.end()
    assert not os.listdir(os.environ["TMPDIR"])
assert os.listdir("/proc/self/fd") == before
"""
        with host(code, scratch) as process:
            assert "refused" in process.stdout.read()
        assert process.returncode == 0

    def test_the_supervisor_being_killed_is_reported(self, kernel, scratch):
        async def main():
            async with started("print(); time.sleep(60)") as guest:
                await guest.first_line()
                processes = supervisor_in(scratch).children(recursive=True)
                supervisor_in(scratch).kill()
                assert "supervisor" in await guest.box.wait()
                eventually(lambda: not any(map(alive, processes)))

        asyncio.run(main())

    @pytest.mark.parametrize("ordinary_user", [False, True])
    @pytest.mark.parametrize("deny_namespaces", [False, True])
    def test_killing_the_host_cleans_up_though_its_fork_lives(self, scratch, request, ordinary_user, deny_namespaces):
        options = {}
        if ordinary_user:
            if os.getuid() != 0 or not os.path.exists("/usr/bin/python3"):
                pytest.skip("needs root, and a Python that any user can run")
            os.chown(scratch, 65534, 65534)
            options = {"python": "/usr/bin/python3", "user": 65534, "group": 65534, "extra_groups": [], "cwd": "/"}
        code = f"""
if {deny_namespaces}:
    from sandbox_rlm.guest import seccomp
    {NO_NAMESPACES}
    do(box.close())
    box = do(LocalBackend().create(Spec(None, False, {{}}, 60, {{}})))
while {request.node.callspec.params["starts"] == "warm"} and not box.has_guest_code:
    do(box.close())
    time.sleep(0.05)
    box = do(LocalBackend().create(Spec(None, False, {{}}, 60, {{}})))
assert start({STRAYS!r}) == "ready"
print(os.fork() or os._exit(len(os.read(0, 1))))
time.sleep(60)
"""
        with host(code, scratch, stdin=subprocess.PIPE, **options) as it:
            fork = psutil.Process(int(it.stdout.readline()))
            processes = set(psutil.Process(it.pid).children(recursive=True)) - {fork}
            assert len(processes) >= 4
            it.send_signal(signal.SIGKILL)
            eventually(lambda: not any(map(alive, processes)))
            assert alive(fork)
            assert not list(scratch.iterdir())

    def test_a_host_that_dies_before_run_leaves_nothing(self, scratch):
        with host("print(os.listdir(os.environ['TMPDIR'])); os._exit(0)", scratch) as process:
            assert "sandbox-rlm-" in process.stdout.read()
        eventually(lambda: not list(scratch.iterdir()))

    def test_a_fork_of_the_host_cannot_harm_the_sandbox(self, scratch):
        code = """
start("print(); print(input())")
fork = os.fork()
if fork == 0:
    asyncio.run(box.close())
    del box
    gc.collect()
    sys.exit()
os.waitpid(fork, 0)
do(box.send(b"still here\\n"))
print(do(box.wait()), do(output.get()).decode().strip())
do(box.close())
"""
        with host(code, scratch) as process:
            assert process.stdout.read() == "exit status 0 still here\n"
