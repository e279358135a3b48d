"""Shipping DSPy and packages to a guest."""

import os
import platform
import shutil
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import dspy
import pytest

from sandbox_rlm import SandboxInterpreter, packages
from sandbox_rlm.connection import Connection
from sandbox_rlm.guest.worker.imports import describe_guest
from sandbox_rlm.packages import commands, host_dspy
from sandbox_rlm.packages.commands import Commands
from sandbox_rlm.packages.guest_python import GuestPython
from sandbox_rlm.packages.wheels import Wheels
from tests.packages.wheels import make_source_archive, make_wheel
from tests.support import error_of, needs_dspy_35, run_python, run_rlm, terminal

SHELL = "import subprocess; subprocess.getoutput(command)"
REQUIRE = "import sys; [require] = [finder.require for finder in sys.meta_path if hasattr(finder, 'require')]"


def uploads(provider):
    return sum(request["op"] == "upload" for request in provider.requests())


def built(tmp_path):
    return list(tmp_path.glob("cache/**/seal"))


def shell(box, command):
    return box(SHELL, {"command": command})


def test_packages_behave_as_installed_ones(make, tmp_path):
    files = {
        "kit.py": "class Cli:\n    def main(): import freezegun; print('entry point'); return 3",
        "kit.pth": "import os; os.environ['KIT'] = str(os.getpid())\nkit_extras\n",
        "kit_extras/extra.py": "",
        "kit-1.0.data/scripts/kit-script": "#!python\nimport sys, kit; print(__name__, sys.argv[1])",
    }
    wheel = make_wheel(tmp_path, "kit", files=files, scripts="kit = kit:Cli.main")
    project = {"src/mine.py": b"import os\n", "test_it.py": b"import freezegun, mine\ndef test(): pass\n"}
    box = make(packages=["ruff", "freezegun", "pytest", wheel], files=project)
    assert "F401" in shell(box, "ruff check src")
    assert "1 passed" in shell(box, "PYTHONPATH=src python -m pytest --disable-plugin-autoload")
    assert shell(box, "kit; echo $?; env -i $(command -v kit-script) 'a b'") == "entry point\n3\n__main__ a b"
    check = "import extra, os; print(os.environ['KIT'] == str(os.getpid()))"
    assert box(check) == "True"
    for python in ("python3 -I", box("import sys; sys.executable")):
        assert shell(box, f'{python} -c "{check}"') == "True"


def test_a_guest_that_has_the_packages_is_sent_nothing_and_still_gets_their_commands(interpreters, no_index, tmp_path):
    box = interpreters(packages=["pandas>=1", "pytest", "absent; python_version < '3'"], env={"PATH": "/usr/bin:/bin"})
    assert box("import dspy; dspy.__file__") == dspy.__file__
    assert shell(box, "pytest --version") == f"pytest {pytest.__version__}"
    assert not built(tmp_path)


def test_a_call_that_only_looks_for_dspy_uploads_and_builds_nothing(provider, no_index, tmp_path):
    look = "from importlib.util import find_spec; assert all(map(find_spec, ['pydantic', 'pydantic_core', 'dspy']))"
    run_rlm("n -> answer", SandboxInterpreter.factory(backend="e2b"), f"{look}; SUBMIT(llm_query('?'))", n=1)
    assert uploads(provider) == 0 and not built(tmp_path)


def test_dspy_is_shipped_once_even_if_the_disk_was_full_at_first(remote, provider):
    box = remote()
    box("import glob, os, resource; limits = resource.getrlimit(resource.RLIMIT_FSIZE)")
    assert "OSError" in error_of(box, "resource.setrlimit(resource.RLIMIT_FSIZE, (99_000, limits[1])); import pydantic")
    assert box("glob.glob(os.environ['TMPDIR'] + '/.sandbox-rlm-*/packages/*')") == []
    shipped = uploads(provider)
    box("resource.setrlimit(resource.RLIMIT_FSIZE, limits); import pydantic, yaml")
    assert uploads(provider) == shipped
    assert box("import dspy; dspy.__version__") == dspy.__version__


@pytest.mark.once
def test_shipping_does_not_count_against_the_step_but_what_follows_does(remote, provider):
    box = remote(execution_timeout=1, on_timeout="interrupt")
    box("import importlib.metadata, tarfile, time\nextract = tarfile.TarFile.extractall")
    box("tarfile.TarFile.extractall = lambda *args: time.sleep(1) or extract(*args)")
    message = error_of(box, "import pydantic_core; print('imported'); time.sleep(60)")
    assert message.startswith("imported\n") and "timed out" in message


@pytest.mark.once
def test_shipping_counts_against_start_timeout(remote, provider, monkeypatch):
    remote()("import pydantic_core")  # fills the cache
    (box := remote()).start()
    monkeypatch.setattr(Connection, "deadline", lambda _: time.monotonic() + 0.3)
    provider.fail("upload", "ok", times=None, delay=1)
    with pytest.raises(dspy.CodeInterpreterError, match=r"too long.*start_timeout"):
        box("import pydantic_core")


@needs_dspy_35
def test_dspy_cannot_reduce_a_failure_to_a_warning(no_index):
    with terminal("(?s)could not be imported.*package index"):
        run_rlm("n -> picture: dspy.Image", SandboxInterpreter.factory(backend="e2b"), "SUBMIT(1)", n=1)


def test_a_model_whose_import_fails_is_told_why_and_can_go_on(remote, no_index, caplog):
    box = remote()
    assert "package index" in error_of(box, "x = 1\nimport dspy")
    assert box("x") == 1 and "Could not ship dspy" in caplog.text


@needs_dspy_35
@pytest.mark.once
def test_the_bridge_works_after_a_look_for_dspy_and_an_interrupted_import(provider):
    provider.fail("upload", "ok", delay=0.4)
    steps = (
        "import importlib.util, signal; importlib.util.find_spec('dspy')",
        "signal.signal(14, signal.default_int_handler); signal.setitimer(0, 0.3)\nimport dspy",
        "import dspy; SUBMIT(dspy.Predict('q -> answer')(q='?').answer)",
    )
    result = run_rlm("n -> answer", SandboxInterpreter.factory(backend="e2b"), *steps, n=1)
    assert "KeyboardInterrupt" in result.trajectory[1]["output"] and result.answer == "from the model"


def test_packages_and_dspy_agree(remote):
    box = remote(packages=["tqdm==4.66.5"])
    assert box("import pydantic, tqdm; tqdm.__version__") == "4.66.5"
    with terminal("(?s)pydantic<2"):
        remote(packages=["pydantic<2"]).start()


def test_an_old_copy_that_was_already_imported_does_not_break_dspy(remote, tmp_path):
    (tmp_path / "typing_extensions.py").write_text("old = True")
    (about := tmp_path / "typing_extensions-1.0.dist-info").mkdir()
    (about / "METADATA").write_text("Name: typing_extensions\nVersion: 1.0\n")
    box = remote(env={"PYTHONPATH": str(tmp_path)})
    assert box("import typing_extensions; typing_extensions.old") is True
    assert box("import dspy; dspy.Predict.__name__") == "Predict"


def test_a_checkout_of_dspy_works_locally_and_stays_unreadable(no_index, tmp_path):
    checkout = tmp_path / "checkout"
    shutil.copytree(Path(dspy.__file__).parent, checkout / "dspy")
    with (checkout / "dspy/__init__.py").open("a") as file:
        file.write("\nedited = True\n")
    script = """
        import dspy, sandbox_rlm
        with sandbox_rlm.SandboxInterpreter() as box:
            print(box('import dspy; dspy.edited'))
            print(box('try: open(path)\\nexcept OSError: print("closed")', {'path': dspy.__file__}))
    """
    assert run_python(script, env=os.environ | {"PYTHONPATH": str(checkout)}) == "True\nclosed\n"


@pytest.mark.once
def test_later_packages_prefer_the_hosts_versions_and_keep_the_guests(remote, provider, index, shipping, monkeypatch):
    for version in ("1.0", "2.0", "3.0"):
        make_wheel(index, "numpy", version)
        make_wheel(index, "pyarrow", version)
        source = f"from types import SimpleNamespace as S; version, options = {version!r}, S(display=S())"
        make_wheel(index, "pandas", version, files={"pandas.py": source}, requires=[f"numpy>={version}"])
    make_wheel(index, "needy", requires=["numpy>=3"])
    monkeypatch.setattr(host_dspy, "pins", lambda: {n: f"{n}==2.0" for n in ("numpy", "pandas", "pyarrow")})
    (box := remote()).start()
    until = time.monotonic() + 60
    shipping[0].ensure(["numpy<2"], until)
    box(f"{REQUIRE}; import numpy; first = numpy; require('pandas', 'pyarrow'); import numpy, pandas, pyarrow")
    assert box("[numpy is first, pandas.version, pyarrow.version]") == [True, "1.0", "2.0"]
    shipping[0].ensure(["pandas", "pyarrow"], until)
    assert uploads(provider) == 2  # pyarrow came with pandas
    with pytest.raises(ImportError, match="numpy>=3"):
        shipping[0].ensure(["needy"], until)
    assert "No module named 'needy'" in error_of(box, "require('needy'); import needy")


@pytest.mark.once
def test_an_install_survives_its_workers_death_and_the_next(remote, provider, index, shipping):
    make_wheel(index, "first", files={"tool.py": "def main(): print('ran')"}, scripts="tool = tool:main")
    make_wheel(index, "numpy", files={"more.pth": "more", "more/extra.py": ""})
    box = remote()
    box("import os, tarfile; tarfile.TarFile.chmod = lambda *_: os._exit(1)")  # once the first file is unpacked
    shipping[0].ensure(["first"], time.monotonic() + 60)
    assert "exit status 1" in error_of(box, "pass")
    assert "exit status 2" in error_of(box, f"{REQUIRE}; require('numpy'); os._exit(2)")
    assert box("import extra, first, numpy") is None and shell(box, "tool") == "ran"
    assert uploads(provider) == 2


def test_a_copy_of_the_layers_works_elsewhere_without_the_host(remote, index, shipping, tmp_path):
    make_wheel(index, "first", files={"both.py": "def main(): print('first')"}, scripts="both = both:main")
    make_wheel(index, "second", files={"both.py": "def main(): print('second')"}, scripts="both = both:main")
    (box := remote()).start()
    shipping[0].ensure(["first"], time.monotonic() + 60)
    shipping[0].ensure(["second"], time.monotonic() + 60)
    shutil.copytree(Path(box("import both; both.__file__")).parents[1], tmp_path / "in box/packages", symlinks=True)
    box.shutdown()
    script = """
        import os, sys, types
        sys.modules["ours"] = types.ModuleType("ours")
        sys.modules["ours"].__path__ = ["src/sandbox_rlm"]
        from ours.guest import inbox
        from ours.guest.worker import imports
        importer = imports.Importer(None, inbox.Inbox(sys.argv[1]), None, {})
        importer.install(imports.describe_guest()["layers"][-1], ["gone"], ["first"])
        import both, first
        both.main(), sys.stdout.flush(), os.system("both")
    """
    assert run_python(script, tmp_path / "in box") == "second\nsecond\n"


@pytest.mark.parametrize("listed", ["words", "needs-words"])
def test_an_old_release_taken_for_want_of_a_wheel_is_named_with_the_fix(listed, remote, index, alone, tmp_path, caplog):
    packages._warn_once.cache_clear()
    make_wheel(index, "words", "1.0")
    make_wheel(index, "words", "2.0", requires=["options"])
    make_wheel(index, "needs_words", requires=["words"])
    make_source_archive(index, "options", f"open({str(tmp_path / 'ran')!r}, 'w')")
    version = "import words; words.version"
    assert [remote(packages=[listed])(version) for _ in range(2)] == ["1.0", "1.0"]
    [warning] = caplog.messages
    assert all(part in warning for part in ("words==1.0", "words==2.0", "options", "pip wheel"))
    caplog.clear()
    packages._warn_once.cache_clear()
    assert remote(packages=[listed, "words==1.0"])(version) == "1.0"
    assert remote(packages=[listed, make_wheel(tmp_path, "options")])(version) == "2.0"
    with terminal("(?s)options.*pip wheel"):
        remote(packages=["words>=2"]).start()
    assert not caplog.messages and not (tmp_path / "ran").exists()


def test_a_first_run_warns_of_nothing_but_a_long_wait(make, index, alone, caplog, monkeypatch):
    make_wheel(index, "base", "1.0")
    make_wheel(index, "base", "2.0")
    make_wheel(index, "fussy", requires=["base<2"])
    assert make(packages=["base", "fussy"])("import base; base.version") == "1.0"
    assert not caplog.messages
    monkeypatch.setattr(commands, "_QUIET_SECONDS", 0)
    make(packages=["base>1"]).start()
    assert caplog.text.count("still fetching base") == 1


@pytest.fixture
def project(no_index, alone, tmp_path, monkeypatch):
    """The working directory, with an index in `wheels/`, in a home that has no uv settings."""
    (wheels := tmp_path / "project/wheels").mkdir(parents=True)
    (tmp_path / "home/uv").mkdir(parents=True)
    for version in ("1.0", "2.0"):
        make_wheel(wheels, "base", version)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(wheels.parent)
    return wheels.parent


NOT_FOR_GUESTS = 'required-version = "<0.1"\noverride-dependencies = ["base==1.0"]\nresolution = "lowest"\n'


@pytest.mark.parametrize("file", ["pyproject.toml", "uv.toml", "../uv.toml", "../home/uv/uv.toml", "../named.toml"])
def test_only_the_index_settings_of_a_file_apply(file, project, remote, monkeypatch):
    wheels = os.path.relpath(project / "wheels", (project / file).parent)
    settings = f"{NOT_FOR_GUESTS}find-links = [{wheels!r}]\npip.require-hashes = true\n"
    Path(file).write_text("[tool.uv]\n" * (file == "pyproject.toml") + settings)
    if "named" in file:
        monkeypatch.setenv("UV_CONFIG_FILE", file)
    assert remote(packages=["base"])("import base; base.version") == "2.0"


def test_only_the_index_variables_apply(project, remote, monkeypatch):
    Path("overrides.txt").write_text("base==1.0")
    for name, value in {"FIND_LINKS": "wheels", "REQUIRE_HASHES": "1", "OVERRIDE": "overrides.txt"}.items():
        monkeypatch.setenv(f"UV_{name}", value)
    assert remote(packages=["base"])("import base; base.version") == "2.0"


def test_a_workspaces_indexes_come_before_the_users(project, monkeypatch):
    def indexes(*entries):
        return "index = [" + ", ".join(f'{{format = "flat", {entry}}}' for entry in entries) + "]\n"

    for folder, name, version in (("wheels", "base", "3.0"), ("more", "base", "4.0"), ("last", "extra", "1.0")):
        (project.parent / "home/uv" / folder).mkdir()
        make_wheel(project.parent / "home/uv" / folder, name, version)
    users = indexes('name = "main", url = "wheels"', 'url = "more", default = true', 'url = "last"')
    (project.parent / "home/uv/uv.toml").write_text(users)
    ours = indexes('name = "main", url = "wheels", default = true')
    Path("pyproject.toml").write_text(f'[tool.uv]\nworkspace.members = ["member"]\n{ours}')
    Path("member").mkdir()
    Path("member/pyproject.toml").write_text('[project]\nname = "member"\nversion = "1"\n[tool.uv]\npackage = false')
    monkeypatch.chdir("member")
    assert wheels_for(guest()).resolve(["base", "extra"], [], {}) == {"base": "base==2.0", "extra": "extra==1.0"}


def test_broken_settings_are_named(project, remote):
    Path("uv.toml").write_text("index = [")
    with terminal(r"uv\.toml are not valid TOML"):
        remote(packages=["base"]).start()


def guest(**about):
    return GuestPython(
        **{"python": "3.10.4", "system": "linux", "machine": "x86_64", "glibc": "2.36", "distributions": {}} | about
    )


def wheels_for(described):
    return Wheels(described, Commands(time.monotonic() + 120, lambda: None))


def test_each_machine_gets_its_own_kind_of_wheel(monkeypatch):
    assert guest().uv_arguments[-1] == "x86_64-manylinux_2_36"
    assert guest(glibc="2.43", machine="aarch64").uv_arguments[-1] == "aarch64-manylinux_2_40"
    assert guest(glibc="2.29").uv_arguments[-1] == "x86_64-manylinux_2_28"
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(platform, "libc_ver", lambda: ("musl", "1.2.5"))
    assert GuestPython.read(describe_guest()).uv_arguments[-1].endswith("-unknown-linux-musl")


@pytest.mark.parametrize("about", [{"glibc": "2.43", "machine": "aarch64"}, {"glibc": "", "python": "3.14.0"}])
def test_dspys_dependencies_resolve_for_other_machines(about):
    assert "pydantic-core" in wheels_for(guest(**about)).resolve(host_dspy.requirements(), [], host_dspy.pins())


def test_a_mac_gets_wheels_for_its_own_system(index):
    make_wheel(index, "metal", "1.0", tag="py3-none-macosx_11_0_arm64")
    make_wheel(index, "metal", "2.0", tag="py3-none-macosx_15_0_arm64")
    for macos, version in (("15.1.1", "2.0"), ("12", "1.0")):
        mac = guest(system="darwin", machine="arm64", glibc="", macos=macos)
        assert wheels_for(mac).resolve(["metal"], [], {}) == {"metal": f"metal=={version}"}


def test_a_version_that_uv_cannot_read_is_left_out(index, monkeypatch):
    found = [("Odd", "1.1build1"), ("a b", "1"), (None, None), ("Fine_One", "1.0")]
    distributions = [SimpleNamespace(metadata={"Name": name, "Version": version}) for name, version in found]
    monkeypatch.setattr(host_dspy.metadata, "distributions", lambda: distributions)
    make_wheel(index, "fine_one", "1.0")
    make_wheel(index, "fine_one", "2.0")
    assert wheels_for(guest()).resolve(["fine-one"], [], host_dspy.pins.__wrapped__()) == {"fine-one": "fine-one==1.0"}
    assert guest(distributions={"odd": ("1.1build1", [])}).satisfies(["odd"])


def test_a_guest_satisfies_a_requirement_only_with_all_that_it_needs():
    requires = ["b>=2", "c; extra == 'more'", "d; python_version > '3.10'"]
    described = guest(distributions={"a": ("1.0", requires), "b": ("2.0", ["a"]), "e-f": ("1", ["missing"])})
    assert described.satisfies(["A>=1", "b"])
    assert not any(described.satisfies([text]) for text in ("a>1", "a[more]", "E_F", "a @ file:///a.whl"))
