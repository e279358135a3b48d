"""Wheels, projects and requirements files in `packages`."""

import hashlib
import logging
import os
import pickle
import re
from pathlib import Path

import pytest

from sandbox_rlm import SandboxInterpreter
from sandbox_rlm.packages import requirements
from tests.packages.wheels import make_wheel
from tests.support import terminal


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
