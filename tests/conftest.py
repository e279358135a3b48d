"""Every test runs with both SDKs pointed at loopback stand-ins, unless `--hosted` names a real service."""

import gc
import os
import re
import signal
import sys
from types import SimpleNamespace

import hypothesis
import pytest
from dspy.utils import DummyLM

from sandbox_rlm import SandboxInterpreter, backends
from tests import third_party
from tests.engines import plugin as engines
from tests.model_server import model_server
from tests.standins import StandIn
from tests.support import PROJECT, eventually

CLOUDS = ["e2b", "superserve"]
KEYS = {"e2b": "E2B_API_KEY", "superserve": "SUPERSERVE_API_KEY"}

hypothesis.settings.register_profile("quick", derandomize=True, database=None, deadline=None, max_examples=200)
hypothesis.settings.load_profile("quick")


def pytest_addoption(parser, pluginmanager):
    pluginmanager.register(engines)
    parser.addoption("--hosted", choices=CLOUDS, help="run the behaviour suite on the real service, which is billed")
    parser.addoption("--every-backend", action="store_true", help="run the tests marked `once` on each backend too")


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell starts background jobs with it ignored
    if (hosted := config.getoption("hosted")) and not os.environ.get(KEYS[hosted]):
        raise pytest.UsageError(f"--hosted {hosted} needs {KEYS[hosted]}")


def pytest_generate_tests(metafunc):
    once = metafunc.definition.get_closest_marker("once") and not metafunc.config.getoption("every_backend")
    names_its_provider = any(mark.args[:1] == ("provider",) for mark in metafunc.definition.iter_markers("parametrize"))
    if "provider" in metafunc.fixturenames and not names_its_provider:
        metafunc.parametrize("provider", CLOUDS[:1] if once else CLOUDS, indirect=True)
    if "backend_name" in metafunc.fixturenames and (engine := engines.chosen(metafunc.config)):
        metafunc.parametrize("backend_name", [engines.Engine(engine).name])
    elif "backend_name" in metafunc.fixturenames:
        hosted = metafunc.config.getoption("hosted")
        # The manual's example backend has to pass the behaviour suite as well.
        extra = ["third-party"] if metafunc.module.__name__.startswith("tests.session.") else []
        metafunc.parametrize("backend_name", [hosted] if hosted else ["local"] if once else ["local", *CLOUDS, *extra])


def pytest_collection_modifyitems(config, items):
    if config.getoption("hosted"):
        items[:] = [item for item in items if item.module.__name__.startswith("tests.session.")]


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all that the tests import


@pytest.fixture(scope="session", autouse=True)
def standins(request):
    with pytest.MonkeyPatch.context() as environment:
        environment.setenv("SANDBOX_RLM_CACHE", str(request.config.cache.mkdir("archives")))
        environment.delenv("SANDBOX_RLM_BACKEND", raising=False)
        environment.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # hundreds of tests start a Python
        environment.setenv("PYTHONPATH", str(PROJECT / "tests/child_python"), prepend=os.pathsep)
        environment.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "true")  # or DSPy downloads a price list
        if request.config.getoption("hosted"):
            yield {}
            return
        for name in [name for name in os.environ if name.startswith(("E2B_", "SUPERSERVE_"))]:
            environment.delenv(name)
        with StandIn("e2b") as e2b, StandIn("superserve") as superserve:
            for name, value in (e2b.env | superserve.env).items():
                environment.setenv(name, value)
            yield {"e2b": e2b, "superserve": superserve}


@pytest.fixture(autouse=True)
def no_sandbox_is_left(standins):
    """Whatever a test does, it must leave no sandbox of ours."""
    yield
    try:
        for provider in standins.values():
            eventually(lambda p=provider: not [s for s in p.sandboxes() if "sandbox_rlm_start" in s["metadata"]])
    finally:
        for provider in standins.values():
            provider.reset()


@pytest.fixture
def provider(request, standins):
    return standins[request.param]


@pytest.fixture
def backend(backend_name, request):
    """What to pass as `backend=`."""
    if backend_name == "third-party":
        return third_party.make_backend()
    if engines.chosen(request.config) and (engine := request.getfixturevalue("engine")).is_gvisor:
        return engine.backend()
    return backend_name


@pytest.fixture
def without_dspy(monkeypatch):
    """`prepare()` leaves DSPy out. Compiling it takes seconds, and most tests are about something else."""
    monkeypatch.setattr("sandbox_rlm.packages.Packages._layers_for_dspy", lambda *_: [])


@pytest.fixture
def interpreters():
    """Makes interpreters, and shuts them down after the test."""
    made = []

    def make(*args, **options):
        made.append(SandboxInterpreter(*args, **options))
        if sys.platform == "win32" and backends.name_of(made[-1].backend) == "local":
            pytest.skip("the local backend refuses on Windows")
        return made[-1]

    yield make
    for interpreter in made:
        interpreter.shutdown()


@pytest.fixture
def make(backend, interpreters):
    """Makes interpreters on each backend in turn."""
    return lambda *args, **options: interpreters(*args, backend=backend, **options)


@pytest.fixture
def cloud(provider, interpreters):
    """Makes interpreters on each stand-in in turn."""
    return lambda *args, **options: interpreters(*args, backend=provider.name, **options)


@pytest.fixture
def box(make):
    """An interpreter as a person drives it: steps give values."""
    return make()


@pytest.fixture
def repl(make):
    """An interpreter as RLM sets it up: steps give text."""
    return make(output_fields=[{"name": "answer"}])


@pytest.fixture
def quick_heartbeats(monkeypatch):
    """The host looks for heartbeats ten times as often as the guest sends them, and so soon gives a connection up."""
    monkeypatch.setattr("sandbox_rlm.connection.transport.HEARTBEAT_SECONDS", 0.2)


@pytest.fixture
def server(monkeypatch):
    """A model that writes `server.steps` in turn, and then refuses every request."""
    server = SimpleNamespace(model="openai/loopback", steps=[])

    def reply(prompt, key):
        if not server.steps:
            return 401, "This key has been revoked."
        thought = dict.fromkeys(re.findall("[`< ](plan|reasoning)(?:[`>]| ##)", prompt), "Go on.")
        [text] = DummyLM([thought | {"code": f"```python\n{server.steps.pop(0)}\n```"}])("format this")
        return text

    with model_server(reply) as url:
        for name in ("OPENAI_API_BASE", "OPENAI_BASE_URL"):
            monkeypatch.setenv(name, url)
        monkeypatch.setenv("OPENAI_API_KEY", "not-a-real-key")
        yield server
