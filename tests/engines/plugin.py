"""`--engine` and `--cluster` run every test that takes a backend on a real engine, and no other test.

Without them, the few tests marked `any_engine` use a Docker or Podman that happens to answer.
"""

import contextlib
import shutil
import subprocess

import pytest

from sandbox_rlm.backends import BY_NAME
from sandbox_rlm.backends.containers.base import ContainerSandbox
from tests.engines.cluster import Cluster
from tests.support import eventually

_NO_ENGINE = "Neither Docker nor Podman answers, so the container tests were skipped."


class Engine:
    def __init__(self, name, cluster=None):
        self.is_gvisor = name == "gvisor"
        self.name = "docker" if self.is_gvisor else name
        self.cluster = cluster

    def backend(self, **settings):
        return BY_NAME[self.name](**({"runtime": "runsc"} if self.is_gvisor else {}), **settings)

    def ask(self, *arguments):
        """What the engine's own program says, with all rights."""
        if self.cluster:
            return self.cluster.admin(*arguments)
        return subprocess.run([self.name, *arguments], capture_output=True, text=True).stdout

    def objects(self):
        return self.cluster.objects() if self.cluster else self.ask("ps", "--all", "--format={{.Names}}")


def chosen(config):
    return "kubernetes" if config.getoption("cluster") else config.getoption("engine")


def pytest_addoption(parser):
    parser.addoption("--engine", choices=["docker", "podman", "gvisor"], help="test on this engine, which must answer")
    parser.addoption("--cluster", metavar="CONTEXT", help="test on this Kubernetes cluster, in new namespaces")


def pytest_configure(config):
    config.addinivalue_line("markers", "any_engine: runs without --engine too")
    config.addinivalue_line("markers", "engines(*names): runs only on these")


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if not (name := chosen(config)):
            return "engine" not in item.fixturenames or item.get_closest_marker("any_engine")
        if name == "gvisor" and item.path.parent.name == "examples":
            return False  # they take a backend by name, and no name selects a runtime
        fits = all(name in mark.args for mark in item.iter_markers("engines"))
        return fits and {"engine", "backend_name"} & set(item.fixturenames)

    items[:] = filter(is_wanted, items)


def pytest_terminal_summary(terminalreporter):
    if any(_NO_ENGINE in str(report.longrepr) for report in terminalreporter.stats.get("skipped", [])):
        terminalreporter.write_line(_NO_ENGINE, yellow=True)


@pytest.fixture(scope="session")
def engine(request, tmp_path_factory):
    """At the end, nothing that was started on it may be left."""
    if not (name := chosen(request.config) or next(filter(_answers, ["docker", "podman"]), None)):
        pytest.skip(_NO_ENGINE)
    made, initialize = [], ContainerSandbox.__init__

    def record(sandbox, *args):
        initialize(sandbox, *args)
        made.append(sandbox.id)

    with contextlib.ExitStack() as stack:
        patch, cluster = stack.enter_context(pytest.MonkeyPatch.context()), None
        patch.setattr(ContainerSandbox, "__init__", record)
        if name == "kubernetes":
            cluster = stack.enter_context(Cluster(request.config.getoption("cluster"), tmp_path_factory.mktemp("kube")))
            patch.setenv("KUBECONFIG", str(cluster.kubeconfig))
        yield (engine := Engine(name, cluster))
        eventually(lambda: not any(map(engine.objects().__contains__, made)), 60)


def _answers(program):
    with contextlib.suppress(subprocess.TimeoutExpired):
        return shutil.which(program) and not subprocess.run([program, "ps"], capture_output=True, timeout=10).returncode
