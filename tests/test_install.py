"""The main job runs from an installed copy, in a new environment outside the checkout."""

import shutil
import subprocess
import sys

import pytest
import uv

from tests.support import PROJECT


def run(*command, cwd):
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.large
def test_a_copy_installed_from_a_wheel_or_a_git_url_works(tmp_path):
    tool = uv.find_uv_bin()
    run(tool, "build", "--python", sys.executable, "--out-dir", "dist", PROJECT, cwd=tmp_path)  # by way of an sdist
    wheel = next(tmp_path.glob("dist/*.whl")).as_uri()
    git_url = f"git+{PROJECT.as_uri()}" if (PROJECT / ".git").exists() else wheel
    run(tool, "venv", "--python", sys.executable, "env", cwd=tmp_path)
    shutil.copytree(PROJECT / "examples", tmp_path / "examples")
    for url, backend in ((wheel, "e2b"), (git_url, "local")):
        run(tool, "pip", "install", "--python", "env", f"sandbox-rlm[examples,e2b] @ {url}", cwd=tmp_path)
        output = run(tmp_path / "env/bin/python", "examples/service_logs.py", "--backend", backend, cwd=tmp_path)
        assert "Answer: search starts failing at line 11242" in output
        assert "All checks that apply passed" in run(tmp_path / "env/bin/sandbox-rlm", "doctor", cwd=tmp_path)
        assert list(tmp_path.glob("env/lib/*/site-packages/sandbox_rlm/py.typed"))
        run(tool, "pip", "uninstall", "--python", "env", "sandbox-rlm", cwd=tmp_path)
