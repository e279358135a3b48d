"""Wheels, projects and requirements files in `packages`."""

import hashlib
import logging
import os
import pickle
import re
from pathlib import Path

import pytest

from sandbox_rlm import Directory, SandboxInterpreter
from sandbox_rlm.packages import projects, requirements
from tests.packages.wheels import make_wheel
from tests.support import error_of, run_rlm, terminal


def test_a_project_is_built_again_only_after_an_edit(interpreters, tmp_path, caplog):
    caplog.set_level(logging.INFO, "sandbox_rlm")
    (code := tmp_path / "my project/mine").mkdir(parents=True)
    (code.parent / "pyproject.toml").write_text(
        '[project]\nname = "mine"\nversion = "1"\n[tool.uv]\nrequired-version = "<0.1"'
    )
    (code / "__init__.py").write_text("value = 1")
    (code / "old.py").touch()
    look = "import importlib.util, mine; [mine.value, bool(importlib.util.find_spec('mine.old'))]"
    assert interpreters(backend="local", packages=[code.parent])(look) == [1, True]
    assert interpreters(backend="e2b", packages=[str(code.parent)])(look) == [1, True]
    assert caplog.text.count("building a wheel") == 1
    (code / "__init__.py").write_text("value = 2")
    (code / "old.py").unlink()
    assert interpreters(backend="local", packages=[code.parent])(look) == [2, False]
    assert sorted(os.listdir(code.parent)) == ["mine", "pyproject.toml"]
    assert max(record.levelno for record in caplog.records) == logging.INFO


def test_a_requirements_file_keeps_its_meaning(interpreters, tmp_path):
    (index := tmp_path / "index").mkdir()
    checked = make_wheel(index, "sandbox_rlm_checked")
    for version in ("1.0", "2.0"):
        make_wheel(index, "sandbox_rlm_limited", version)
    own = make_wheel(tmp_path, "own", requires=["sandbox-rlm-limited; extra == 'more'"])
    (tmp_path / "limits.txt").write_text("sandbox-rlm-limited<2")
    (tmp_path / "base.txt").write_text(f"-f index  # here\n-c limits.txt\n./{own.name}[more]\n")

    def box_with(checksum):
        (tmp_path / "all.txt").write_text(f"-r base.txt\nsandbox-rlm-checked==1.0 \\\n  --hash=sha256:{checksum}\n")
        return interpreters(packages=[tmp_path / "all.txt"])

    box = box_with(hashlib.sha256(checked.read_bytes()).hexdigest())
    assert box("import own, sandbox_rlm_checked, sandbox_rlm_limited as limited; limited.version") == "1.0"
    with terminal("(?i)hash mismatch"):
        box_with("0" * 64).start()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_requirements_file_from_windows_installs(encoding, interpreters, tmp_path):
    make_wheel(tmp_path, "own")
    (tmp_path / "list.txt").write_bytes("\ufeff# é\r\npytest \\\r\n  >=1\r\n".encode(encoding))
    (tmp_path / "all.txt").write_bytes("\ufeff./own-1.0-py3-none-any.whl\r\n".encode(encoding))
    assert requirements.read([tmp_path / "list.txt"]).requirements == ["pytest>=1"]
    assert interpreters(packages=[tmp_path / "all.txt"])("import own; own.version") == "1.0"


def test_the_prompt_has_names_and_no_paths_or_credentials(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder, file, text in (
        ("a", "pyproject.toml", "[project]\nname = 'modern'"),
        ("b", "setup.py", "setup(name='legacy')"),
    ):
        Path(folder).mkdir()
        Path(folder, file).write_text(text)
    lines = ["-i https://me:secret@index.invalid", "-e ./b", "far @ https://me:secret@index.invalid/far.whl"]
    Path("requirements.txt").write_text("\n".join([*lines, "never; python_version < '3'"]))
    packages = [make_wheel(tmp_path, "my_wheel").name, Path("a"), "requirements.txt", "./missing", "pandas>=2"]
    assert requirements.names(packages) == ["my-wheel", "modern", "far", "legacy", "pandas"]
    told = pickle.loads(pickle.dumps(SandboxInterpreter.factory(packages=packages))).execution_instructions
    assert "legacy" in told and not re.search(r"secret|\.whl|\.txt|missing", told)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("./missing", "does not exist"),
        ("-e .", "has no pyproject.toml"),
        ("-r list.txt", "includes itself"),
        ("--no-binary :all:", "--no-binary is not supported"),
        ("git+https://me:secret@host.invalid/x?token=secret", "'name @ URL'"),
    ],
)
def test_a_bad_line_is_named_with_its_file(line, complaint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("list.txt").write_text(line)
    with pytest.raises(ValueError, match=f"{complaint}.*list.txt") as raised:
        requirements.read(["list.txt"])
    assert "secret" not in str(raised.value)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """A project in a repository. Its build makes one module that the source lacks."""
    setup = """
import pathlib, setuptools, setuptools.command.build_py as build
class Build(build.build_py):
    def run(self):
        super().run()
        pathlib.Path(self.build_lib, "shop/_version.py").write_text("version = 7")
setuptools.setup(cmdclass={"build_py": Build})
"""
    files = {
        "pyproject.toml": '[project]\nname = "shop"\nversion = "1"\nscripts.shop = "shop.prices:main"',
        "setup.py": setup,
        "src/shop/__init__.py": "from ._version import version",
        "src/shop/prices.py": "total = 3\ndef main(): print(total)",
        "src/shop/old.py": "",
        "docs/shop/__init__.py": "",
        "tests/test_it.py": "from shop.prices import total\ndef test(): assert total == 3",
    }
    return write(tmp_path_factory.mktemp("repository") / "shop", files)


EDIT = """
import os, pathlib, subprocess
def run(command): return subprocess.getoutput(f"cd '{repo}'; PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {command}")
assert "1 passed" in run("pytest tests"), run("pytest tests")
pathlib.Path(repo, "src/shop/prices.py").write_text("total = 'nonsense'\\ndef main(): print(total)")
pathlib.Path(repo, "src/shop/old.py").unlink()
assert "1 failed" in run("pytest tests") and run("shop") == "nonsense"
import importlib.util, shop.prices
assert (shop.prices.total, shop.version, importlib.util.find_spec("shop.old")) == ("nonsense", 7, None)
"""


def test_a_project_in_files_is_imported_from_the_copy_that_is_edited(make, shop):
    box = make(packages=[shop, "pytest"], files={"all": shop.parent})
    box(EDIT, {"repo": "all/shop"})
    assert "exit status 1" in error_of(box, "os._exit(1)")
    assert box("os.chdir('/'); import shop.prices; shop.prices.total") == "nonsense"


def test_each_turn_imports_its_own_directory_input(backend, shop):
    with SandboxInterpreter.factory(backend=backend, packages=[shop, "pytest"]).session() as chat:
        run_rlm("n -> answer", chat, "import shop.prices; SUBMIT('the wheel')", n=1)
        run_rlm("repo: Directory -> answer", chat, f"{EDIT}\nSUBMIT('the copy')", repo=Directory(shop))


def test_modules_are_found_in_any_layout(tmp_path):
    members = {"mine/__init__.py": "", "mine/a.py": "a = 1", "space/inner/__init__.py": "", "made/__init__.py": ""}
    wheel = make_wheel(tmp_path, "single", files=members)
    sources = {"lib/__init__.py": "", "lib/a.py": "a = 1", "tests/__init__.py": "", "x/space/inner/__init__.py": ""}
    project = write(tmp_path / "project", sources | {"single.py": "", "x/single.py": "version = '1.0'\n"})
    assert projects.modules_in(projects.Built(project, wheel, [])) == {
        "mine/__init__.py": project / "lib/__init__.py",
        "space/inner/__init__.py": project / "x/space/inner/__init__.py",
        "single.py": project / "x/single.py",
    }


def test_dependency_groups_work_as_extras_do(interpreters, tmp_path, monkeypatch):
    names = ["for_extra", "for_group", "for_included", "unasked"]
    for name in names:
        make_wheel(tmp_path, f"sandbox_rlm_{name}")
    monkeypatch.setenv("UV_FIND_LINKS", str(tmp_path))
    settings = """
        [project]
        name = "grouped"
        version = "1"
        optional-dependencies.plots = ["sandbox-rlm-for-extra"]
        [dependency-groups]
        Dev_Tools = ["sandbox-rlm-for-group", {include-group = "lint"}]
        lint = ["sandbox-rlm-for-included"]
        docs = ["sandbox-rlm-unasked"]
        loop = [{include-group = "loop"}]
    """
    project = write(tmp_path / "grouped", {"pyproject.toml": settings, "grouped.py": ""})
    box = interpreters(
        packages=[f"{project}[plots,dev-tools] ; os_name == 'posix'", f"{project}[docs] ; os_name == ''"]
    )
    look = "import importlib.util; [bool(importlib.util.find_spec(f'sandbox_rlm_{name}')) for name in names]"
    assert box(look, {"names": names}) == [True, True, True, False]
    with terminal("no extra or dependency group 'test'. It has dev-tools, docs, lint, loop, plots"):
        interpreters(packages=[f"{project}[test]"]).start()
    with terminal("'loop' includes itself"):
        interpreters(packages=[f"{project}[loop]"]).start()
