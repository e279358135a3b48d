"""Local sandboxes that are forked from a warm parent. test_local.py has the decoy tests, which run cold and warm."""

import signal
import sys
import sysconfig
import textwrap
import venv

import psutil
import pytest

from sandbox_rlm import SandboxInterpreter
from sandbox_rlm.backends.local import LocalBackend, policy, sandbox, warm
from sandbox_rlm.guest.preloaded import LIBRARIES
from tests.backends.kernels import NO_NAMESPACES, patch_launcher, starting
from tests.programs import programs
from tests.support import error_of, eventually, run_python, run_rlm

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a warm parent")

# Whether a module is the parent's. What was there before the fork is frozen, and so is not listed.
IS_INHERITED = "import gc; is_inherited = lambda module: not any(each is vars(module) for each in gc.get_objects())"
# It looks for both halves of a word, so that the search does not itself put the word in memory.
SEARCH = """
import ctypes, re
def in_memory(head, tail):
    for line in open("/proc/self/maps").readlines():
        begin, end = (int(edge, 16) for edge in line.split()[0].split("-"))
        if line.split()[1].startswith("rw"):
            area = (ctypes.c_char * (end - begin)).from_address(begin)
            if re.search(head + b"(?:)" + tail, area):
                return True
    return False
"""


def local(**options):
    return SandboxInterpreter(**{"backend": "local", **options})


def is_warm(box):
    box.start()
    return box._session._repl.connection.sandbox.has_guest_code


@pytest.fixture
def bare(monkeypatch):
    with starting(monkeypatch, "warm") as starts:
        yield starts


class TestWithEveryLibrary:
    @pytest.fixture(scope="class", autouse=True, params=["namespaces", "no namespaces"])
    @classmethod
    def mode(cls, request, tmp_path_factory):
        with pytest.MonkeyPatch.context() as patch, starting(patch, "warm", LIBRARIES):
            if request.param == "no namespaces":
                patch_launcher(patch, tmp_path_factory.mktemp("launcher"), NO_NAMESPACES)
            yield request.param

    @pytest.fixture
    def box(self):
        with local() as box:
            assert is_warm(box)
            yield box

    @pytest.fixture
    def with_proc(self, box):
        if not box("import os; os.getppid() == 1 and os.access('/proc/1', 0)"):
            pytest.skip("the guest has no /proc of its own")

    @pytest.mark.parametrize("name", programs.LIBRARIES)
    def test_library(self, box, name):
        box(programs.PRELUDE)
        box(textwrap.dedent(programs.LIBRARIES[name]))

    @pytest.mark.parametrize("name", programs.COMMANDS)
    def test_command(self, box, name):
        if not box(f"import shutil; shutil.which({name!r})"):
            pytest.skip(f"{name} is not installed in a system directory")
        box(programs.PRELUDE)
        box(textwrap.dedent(programs.COMMANDS[name]))

    def test_libraries_are_out_of_sight_until_imported_and_then_adjusted(self, box):
        box(IS_INHERITED)
        assert (
            box(f"import sys, importlib.util; importlib.util.find_spec('pandas'); sys.modules.keys() & {[*LIBRARIES]}")
            == set()
        )
        for name in LIBRARIES:
            assert box(f"import {name}; is_inherited({name})"), name
        assert box("pandas.options.display.width") == 200
        assert "chart-1.png" in box("import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.show()")

    def test_threads_and_pools_work(self, box):
        code = """
            import multiprocessing, numpy, pyarrow
            def total(n):
                return float((numpy.ones((n, n)) @ numpy.ones((n, n))).sum())
            table = pyarrow.table({"key": numpy.arange(200_000) % 2})
            counts = table.group_by("key").aggregate([([], "count_all")])["count_all"].to_pylist()
            with multiprocessing.Pool(2) as pool, multiprocessing.get_context("spawn").Pool(1) as new:
                result = total(400), pool.map(total, [400]), counts, new.apply(numpy.add, [1, 2]).item()
            result
        """
        assert box(textwrap.dedent(code)) == (400**3, [400**3], [100_000] * 2, 3)

    def test_a_call_links_dspy_to_the_host(self):
        steps = [
            "import sys; before = 'dspy' in sys.modules",
            "import dspy; SUBMIT(f'{before} {type(dspy.settings.adapter).__name__}')",
        ]
        assert (
            run_rlm("n -> answer", SandboxInterpreter.factory(backend="local"), *steps, n=1).answer
            == "False HostAdapter"
        )

    def test_random_numbers_are_its_own(self, box):
        code = "import numpy, pandas, random, tempfile; random.random(), numpy.random.rand(), tempfile.mktemp(dir='.')"
        with local() as other:
            assert not set(box(code)) & set(other(code))

    def test_paths_are_its_own(self, box):
        box("import dspy.clients, matplotlib as mpl, site, tempfile")
        temporary = box("tempfile.gettempdir()")
        in_home = box("mpl.get_cachedir(), mpl.get_configdir(), dspy.clients.DISK_CACHE_DIR, site.USER_BASE")
        assert temporary == box("import os; os.environ['TMPDIR']")
        assert all(path.startswith(box("os.environ['HOME']")) for path in in_home), in_home

    def test_env_and_the_time_zone_take_effect(self):
        with local(env={"CHOSEN": "é", "TZ": "Asia/Tokyo"}) as box:
            assert is_warm(box)
            code = "import os, pandas; os.popen('echo $CHOSEN').read(), pandas.Timestamp.fromtimestamp(0).hour"
            assert box(code) == ("é\n", 9)

    @pytest.mark.parametrize(
        "options",
        [
            *(
                {"env": {name: "1"}}
                for name in ("OPENBLAS_NUM_THREADS", "PYTHONHASHSEED", "MPLBACKEND", "DSPY_CACHE_LIMIT")
            ),
            {"env": {"HOME": "/tmp"}},
            {"packages": ["pandas"]},
            {"backend": LocalBackend(memory_mb=128)},
        ],
        ids=str,
    )
    def test_a_sandbox_that_could_tell_starts_cold(self, options):
        with local(**options) as box:
            assert not is_warm(box)

    @pytest.mark.parametrize(
        ("before", "after"),
        [
            ("os.environ['MPLBACKEND'] = 'svg'", "import matplotlib.pyplot as plt; plt.get_backend() == 'svg'"),
            (
                "open('matplotlibrc', 'w').write('lines.linewidth: 7')",
                "import pandas; pandas.Series([1, 2]).plot().lines[0].get_linewidth() == 7",
            ),
            (
                "os.environ['MPLCONFIGDIR'] = os.getcwd()",
                "import pandas, matplotlib; pandas.Series([1]).plot(); matplotlib.get_cachedir() == os.getcwd()",
            ),
            ("os.environ['TQDM_DISABLE'] = '1'", "import tqdm; tqdm.tqdm([]).disable"),
            (
                "os.environ['DSPY_CACHEDIR'] = os.getcwd()",
                "import dspy.clients; dspy.clients.DISK_CACHE_DIR == os.getcwd()",
            ),
            (
                "os.environ['NUMPY_MADVISE_HUGEPAGE'] = '0'",
                "import pandas, numpy; pandas.DataFrame({'a': ['x']}).to_parquet('a.parquet')\n"
                "not numpy._core.multiarray._get_madvise_hugepage() and pandas.read_parquet('a.parquet').a[0] == 'x'",
            ),
            *(
                (
                    f"os.environ[{name!r}] = '1'",
                    "import pandas, threadpoolctl; threadpoolctl.threadpool_info()[0]['num_threads'] == 1",
                )
                for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS")
            ),
        ],
    )
    def test_what_code_sets_before_an_import_takes_effect(self, box, before, after):
        box(f"import os; {before}")
        assert box(after) is True

    def test_a_setting_that_no_library_reads_costs_no_import(self, box):
        box(f"{IS_INHERITED}; import os; os.environ.update(STAGE='test', OPENBLAS_NUM_THREADS='1')")
        box("os.environ['PATH'] += ':/nowhere'")
        for name in LIBRARIES:
            assert box(f"import {name}; is_inherited({name})"), name

    def test_inherited_libraries_take_nothing_from_the_cap(self):
        with local(
            backend=LocalBackend(memory_mb=4000), env={"OMP_NUM_THREADS": str(policy.thread_count(4096))}
        ) as box:
            assert is_warm(box) and box._session._repl.connection.memory == 4000 << 20
            box("import mmap; mmap.mmap(-1, 3880 << 20, mmap.MAP_PRIVATE).close()")
            assert "memory" in error_of(box, "mmap.mmap(-1, 4000 << 20, mmap.MAP_PRIVATE)").lower()

    def test_no_trace_of_one_sandbox_is_in_the_next(self, with_proc, monkeypatch):
        monkeypatch.setenv("HOST_KEY", "decoy-host")
        with local(env={"API_KEY": "decoy-key"}) as first:
            assert is_warm(first)
            first.execute(SEARCH, {"text": "decoy-input"})
            tails = [b"key", b"input"]
            assert first(f"[in_memory(b'decoy-', tail) for tail in {tails}]") == [True, True]
            name = first.sandbox_id.removeprefix("local-").encode()
            with local() as second:
                assert is_warm(second)
                second(SEARCH)
                assert second(f"[in_memory(b'decoy-', tail) for tail in {[*tails, b'host']}]") == [False] * 3
                assert not second(f"in_memory({name[:4]}, {name[4:]})")

    def test_it_looks_as_a_cold_one_does(self, with_proc, box, monkeypatch):
        code = """
            import ctypes, os, re, signal, sys
            def own(name):
                return open(f"/proc/self/{name}").read()
            status = re.findall(r"(?m)^(?:Sig[BIC]|Cap|NoNew|Seccomp|Umask|Threads).*", own("status"))
            names = sorted(line.partition("=")[0] for line in own("environ").split("\\0"))
            dumpable = ctypes.CDLL(None).prctl(3)
            [status, names, own("cmdline")[:60], dumpable, len(os.listdir("/proc/self/fd")), hash("a"), repr(sys.flags),
             sys.prefix, sys.argv, sys.stdout.encoding, sorted(os.environ), os.listdir(os.environ["HOME"])]
        """
        monkeypatch.setattr(warm, "parent_for", lambda *_: None)
        with local() as cold:
            assert box(textwrap.dedent(code)) == cold(textwrap.dedent(code))

    @pytest.mark.parametrize("newcomer", ["numpy", "pyarrow", "dateutil", "bottleneck"])
    def test_a_package_that_arrives_later_is_the_one_that_libraries_use(self, box, newcomer):
        """The first three replace what pandas imported in the parent. The last one it looked for and did not find."""
        box(IS_INHERITED)
        code = f"""
            import importlib, os, shutil, sys
            os.mkdir("layer")
            site = {sysconfig.get_path("purelib")!r}
            for name in os.listdir(site):
                if name in ({newcomer!r}, "{newcomer}.libs"):
                    needless = shutil.ignore_patterns("tests", "include")
                    shutil.copytree(f"{{site}}/{{name}}", f"layer/{{name}}", ignore=needless)
            if not os.listdir("layer"):
                open("layer/bottleneck.py", "w").write("__version__ = '2099.1'")
            sys.path.insert(0, os.path.abspath("layer"))
            import pandas
            assert not is_inherited(pandas) and "/layer/" in sys.modules[{newcomer!r}].__file__
            import numpy, pyarrow, matplotlib.pyplot as plt
            frame = pyarrow.table(pandas.DataFrame({{"n": [1, 2]}})).to_pandas()
            frame.plot().figure.savefig("plot.png")
            isinstance(frame["n"].to_numpy(), numpy.ndarray)
        """
        assert box(textwrap.dedent(code))


class TestTheParent:
    def test_it_follows_what_guests_import(self, bare):
        with local() as box:
            box("import json, numpy")
            assert warm._parents.current.libraries == []
        with local() as box:
            assert box(f"{IS_INHERITED}; import numpy; is_inherited(numpy)")
        warm.note_imports(["os", "conftest"])
        assert warm._parents.imported == {"numpy"}

    def test_its_death_harms_no_sandbox(self, bare):
        with local() as running:
            running("x = 1")
            warm._parents.current.process.kill()
            with local() as later:
                assert running("x") == later("1") == 1

    @pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGSTOP])
    def test_one_that_does_not_answer_fails_no_start(self, bare, monkeypatch, stop):
        fork = warm.Parent.fork
        monkeypatch.setattr(sandbox, "_SECONDS_TO_FORK", 0.2)
        monkeypatch.setattr(warm.Parent, "fork", lambda it, *rest: (it.process.send_signal(stop), fork(it, *rest)))
        with local() as box:
            assert not is_warm(box) and box("1") == 1 and bare == [True]

    def test_it_ends_when_idle(self, bare, monkeypatch, tmp_path):
        patch_launcher(monkeypatch, tmp_path, "from sandbox_rlm.backends.local import parent; parent._IDLE_SECONDS = 1")
        with local() as box:
            box.start()
            eventually(lambda: not warm._parents.current.is_alive())
            assert box("1") == 1

    def test_a_program_gets_one_unasked_its_fork_another_and_they_end_with_it(self):
        script = """
            import os
            from sandbox_rlm.backends.local import warm
            from tests.backends.test_local_warm import is_warm, local

            def until_warm():
                for count in range(500):
                    with local() as box:
                        if is_warm(box):
                            return print(warm._parents.current.process.pid, flush=True)
                    assert count or not warm._parents.next, "a program's only sandbox needs no parent"

            until_warm()
            if os.fork() == 0:
                until_warm()
                os._exit(0)
            os.wait()
            until_warm()
            os._exit(0)
        """
        first, of_the_fork, again = map(int, run_python(script).split())
        assert first == again != of_the_fork
        eventually(lambda: not any(map(is_running, (first, of_the_fork))))

    @pytest.fixture
    def site(self, tmp_path, monkeypatch):
        """The site-packages of another environment, whose Python the guests now run."""
        venv.create(prefix := tmp_path / "environment", symlinks=True)
        [site] = prefix.glob("lib/*/site-packages")
        monkeypatch.setattr(sys, "executable", str(prefix / "bin/python"))
        monkeypatch.setattr(sys, "exec_prefix", str(prefix))
        monkeypatch.syspath_prepend(site)
        return site

    def test_an_upgraded_library_is_served_new(self, bare, site):
        warm.note_imports(["numpy"])
        for version in (1, 22):
            (site / "numpy.py").write_text(f"version = {version}")
            (site / f"numpy-{version}.dist-info").mkdir()
            with local() as box:
                assert box(f"{IS_INHERITED}; import numpy; numpy.version, is_inherited(numpy)") == (version, True)

    def test_a_file_that_is_put_among_the_programs_later_is_not_granted(self, bare, site):
        directory = site.parents[2] / "bin"
        for script in directory.glob("[aA]ctivate*"):
            script.unlink()  # so that the directory is granted whole
        for name in ("tool", ".env"):
            (directory / name).touch(0o755 if name == "tool" else 0o644)
            with local() as box:
                assert is_warm(box)
                assert box(f"import os; os.system('cat {directory / name}') == 0") == (name == "tool")

    def test_it_reads_no_more_than_a_guest_may(self, bare, site, tmp_path):
        (project := tmp_path / "project").mkdir()
        (project / "numpy.py").write_text("key = 'decoy'")
        (site / "editable.pth").write_text(str(project))
        eager = (
            f"import contextlib, sys\nwith contextlib.suppress(OSError): sys.key = open('{project}/numpy.py').read()"
        )
        (site / "sitecustomize.py").write_text(eager)
        warm.note_imports(["numpy"])
        with local(installable=[]) as box:
            assert is_warm(box) and box("import sys; 'sitecustomize' in sys.modules and not hasattr(sys, 'key')")
            assert "No module named" in error_of(box, "import numpy")

    def test_its_imports_have_no_network(self, bare, site):
        code = "import socket\ntry: socket.socket().close(); refused = False\nexcept PermissionError: refused = True"
        (site / "numpy.py").write_text(code)
        warm.note_imports(["numpy"])
        with local() as box:
            assert box(f"{IS_INHERITED}; import numpy; is_inherited(numpy) and numpy.refused")

    def test_one_whose_import_fails_is_not_tried_again(self, bare, site):
        (site / "numpy.py").write_text("raise RuntimeError('broken')")
        warm.note_imports(["numpy"])
        with local() as box:
            assert not is_warm(box) and "broken" in error_of(box, "import numpy")
        assert warm._parents._failed == ["numpy"] and not warm._parents.next


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
