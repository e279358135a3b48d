"""Shipping DSPy and packages to a guest."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dspy
import pytest

from sandbox_rlm import SandboxInterpreter
from sandbox_rlm.transfer import host_dspy
from sandbox_rlm.transfer.commands import Commands
from sandbox_rlm.transfer.guest_python import GuestPython
from sandbox_rlm.transfer.wheels import Wheels
from tests.support import error_of, needs_dspy_35, run_python, run_rlm, terminal


def uploads(provider):
    return sum(request["op"] == "upload" for request in provider.requests())


@pytest.fixture
def no_index(monkeypatch, tmp_path):
    """A host with empty caches and no way to a package index."""
    monkeypatch.setenv("SANDBOX_RLM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.setenv("UV_OFFLINE", "1")


def test_a_call_that_never_imports_dspy_uploads_and_builds_nothing(provider, no_index, tmp_path):
    run_rlm("n -> answer", SandboxInterpreter.factory(backend=provider.name), "SUBMIT(llm_query('?'))", n=1)
    assert uploads(provider) == 0 and not (tmp_path / "cache").exists()


def test_shipping_happens_once_and_does_not_count_against_the_step(cloud, provider, monkeypatch):
    provider.fail("upload", "ok", delay=9)
    box = cloud(execution_timeout=8)
    assert box("import dspy; dspy.__version__") == dspy.__version__
    shipped = uploads(provider)
    assert box("import jsonschema, pydantic, yaml") is None and uploads(provider) == shipped
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_NO_CACHE", "1")
    assert cloud()("import dspy; dspy.__version__") == dspy.__version__  # from our cache


def test_unpacking_does_not_count_against_the_step_but_what_follows_does(cloud):
    box = cloud(execution_timeout=3, on_timeout="interrupt")
    box("import tarfile, time\nextract = tarfile.TarFile.extractall")
    box("tarfile.TarFile.extractall = lambda *args: time.sleep(4) or extract(*args)")
    message = error_of(box, "import pydantic; print('imported'); time.sleep(60)")
    assert message.startswith("imported\n") and "timed out" in message


def test_shipping_counts_against_start_timeout(cloud, provider):
    cloud()("import dspy")  # fills the cache
    box = cloud(start_timeout=5)
    provider.fail("upload", "ok", times=None, delay=8)
    with terminal("too long.*start_timeout"):
        box("import dspy")


def test_a_guest_that_has_what_is_needed_is_sent_nothing(interpreters, no_index, tmp_path):
    box = interpreters(packages=["pandas>=1", "absent; python_version < '3'"])
    assert box("import dspy, pandas; dspy.__file__") == dspy.__file__
    assert not (tmp_path / "cache").exists()


@needs_dspy_35
def test_dspy_cannot_reduce_a_failure_to_a_warning(provider, no_index):
    factory = SandboxInterpreter.factory(backend=provider.name)
    with terminal("(?s)could not be imported.*package index"):
        run_rlm("n -> picture: dspy.Image", factory, "SUBMIT(1)", n=1)


def test_a_model_whose_import_fails_is_told_why_and_can_go_on(cloud, no_index, caplog):
    box = cloud()
    assert "package index" in error_of(box, "x = 1\nimport dspy")
    assert box("x") == 1 and "Could not ship dspy" in caplog.text


@needs_dspy_35
def test_an_interrupted_import_can_be_repeated(provider):
    provider.fail("upload", "ok", delay=2)
    steps = (
        "import signal; signal.signal(14, signal.default_int_handler); signal.setitimer(0, 1)\nimport dspy",
        "import dspy; SUBMIT(dspy.Predict('q -> answer')(q='?').answer)",
    )
    result = run_rlm("n -> answer", SandboxInterpreter.factory(backend=provider.name), *steps, n=1)
    assert "KeyboardInterrupt" in result.trajectory[0]["output"] and result.answer == "from the model"


@pytest.mark.parametrize("first", ["dspy", "tqdm"])
def test_packages_and_dspy_agree_whichever_is_imported_first(standins, interpreters, first):
    box = interpreters(backend="e2b", packages=["tqdm==4.66.5"])
    assert box(f"import {first}\nimport dspy, tqdm; tqdm.__version__") == "4.66.5"
    with terminal("(?s)pydantic<2"):
        interpreters(backend="e2b", packages=["pydantic<2"]).start()


def test_an_old_copy_that_was_already_imported_does_not_break_dspy(cloud, tmp_path):
    (tmp_path / "typing_extensions.py").write_text("old = True")
    (about := tmp_path / "typing_extensions-1.0.dist-info").mkdir()
    (about / "METADATA").write_text("Name: typing_extensions\nVersion: 1.0\n")
    box = cloud(env={"PYTHONPATH": str(tmp_path)})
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
            print(box('try: open(path)\\nexcept PermissionError: print("closed")', {'path': dspy.__file__}))
    """
    assert run_python(script, env=os.environ | {"PYTHONPATH": str(checkout)}) == "True\nclosed\n"


def test_several_processes_can_build_the_same_archive_at_once(monkeypatch, tmp_path):
    monkeypatch.setenv("SANDBOX_RLM_CACHE", str(tmp_path))
    script = "import sandbox_rlm as s; print(s.E2BInterpreter(packages=['six==1.16.0'])('import six; six.__version__'))"
    with ThreadPoolExecutor() as threads:
        assert list(threads.map(run_python, [script] * 3)) == ["1.16.0\n"] * 3
    assert sorted(path.name.partition("-")[2] for path in tmp_path.iterdir()) == [
        "layer.tar.gz",
        "pins.txt",
        "pins.txt",
    ]


def guest(**about):
    return GuestPython(
        **{"python": "3.10.4", "system": "linux", "machine": "x86_64", "glibc": "2.36", "distributions": {}} | about
    )


@pytest.mark.parametrize(
    ("about", "platform"),
    [
        ({}, "x86_64-manylinux_2_36"),
        ({"glibc": "2.43", "machine": "aarch64"}, "aarch64-manylinux_2_40"),
        ({"glibc": "2.29"}, "x86_64-manylinux_2_28"),
        ({"glibc": ""}, "x86_64-unknown-linux-musl"),
        ({"glibc": "", "system": "darwin", "machine": "arm64"}, "aarch64-apple-darwin"),
    ],
)
def test_dspys_dependencies_resolve_for_other_machines(about, platform):
    wheels = Wheels(guest(**about), Commands(time.monotonic() + 120, lambda: None))
    pins = wheels.resolve(host_dspy.requirements(), [], host_dspy.pins())
    assert guest(**about).uv_arguments[-1] == platform and "pydantic-core" in pins


def test_a_guest_satisfies_a_requirement_only_with_all_that_it_needs():
    requires = ["b>=2", "c; extra == 'more'", "d; python_version > '3.10'"]
    described = guest(distributions={"a": ("1.0", requires), "b": ("2.0", ["a"]), "e-f": ("1", ["missing"])})
    assert described.satisfies(["A>=1", "b"])
    assert not any(described.satisfies([text]) for text in ("a>1", "a[more]", "E_F", "a @ file:///a.whl"))
