import pytest

from sandbox_rlm import packages
from sandbox_rlm.packages import host_dspy


@pytest.fixture
def provider(standins):
    """Nothing here depends on which cloud it is."""
    return standins["e2b"]


@pytest.fixture
def remote(interpreters):
    return lambda **options: interpreters(backend="e2b", **options)


@pytest.fixture
def no_index(monkeypatch, tmp_path):
    """A host with empty caches and no way to a package index."""
    monkeypatch.setenv("SANDBOX_RLM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.setenv("UV_OFFLINE", "1")


@pytest.fixture
def index(no_index, monkeypatch, tmp_path):
    """A directory that stands for the index."""
    (directory := tmp_path / "index").mkdir()
    monkeypatch.setenv("UV_FIND_LINKS", str(directory))
    return directory


@pytest.fixture
def shipping(monkeypatch):
    """The `Packages` of each sandbox, in the order of their starts."""
    made, initialize = [], packages.Packages.__init__
    monkeypatch.setattr(packages.Packages, "__init__", lambda self, *args: made.append(self) or initialize(self, *args))
    return made


@pytest.fixture
def alone(monkeypatch):
    """DSPy needs nothing, so that an index of a few wheels is enough."""
    monkeypatch.setattr(host_dspy, "requirements", list)
