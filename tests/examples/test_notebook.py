import json
import re
import sys

import nbformat
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

from tests.support import PROJECT

NOTEBOOK = PROJECT / "examples" / "quickstart.ipynb"


def as_text(bundle):
    return bundle.get("text/plain", "") + "".join(f"[{kind}]" for kind in bundle if kind.startswith("image/"))


@pytest.fixture
def run_notebook(backend, monkeypatch, tmp_path):
    """Gives what the notebook printed, on a kernel of this very Python whatever kernels the machine has."""
    kernel = tmp_path / "kernels" / "under-test"
    kernel.mkdir(parents=True)
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (kernel / "kernel.json").write_text(json.dumps({"argv": command, "display_name": "test", "language": "python"}))
    for name in ("JUPYTER_PATH", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("SANDBOX_RLM_BACKEND", backend)

    def run():
        notebook = nbformat.read(NOTEBOOK, as_version=4)
        NotebookClient(notebook, kernel_name=kernel.name, timeout=240).execute(cwd=NOTEBOOK.parent)
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        return "".join(output.get("text") or as_text(output["data"]) for output in outputs)

    return run


def test_it_is_stored_without_outputs():
    cells = nbformat.read(NOTEBOOK, as_version=4).cells
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in cells)


@pytest.mark.once
def test_it_runs_inside_the_kernels_loop(run_notebook, backend):
    output = run_notebook()
    assert f"backend={backend} " in output
    assert "Total: 9.0" in output
    assert "Model: scripted" in output
    assert output.count("Step 1") == 1
    assert re.search(r"region +Americas +Asia +Europe", output) and "<File 'chart.png'" in output
    assert output.count("[image/png]") == 2  # in the step that drew it, and in the answer


@pytest.mark.once
def test_a_failing_model_stops_it(run_notebook, server, monkeypatch):
    monkeypatch.setenv("EXAMPLE_MODEL", server.model)
    with pytest.raises(CellExecutionError, match="This key has been revoked"):
        run_notebook()
