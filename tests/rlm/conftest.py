import functools

import pytest

from sandbox_rlm import SandboxInterpreter


@pytest.fixture
def factory_with(backend):
    return functools.partial(SandboxInterpreter.factory, backend=backend)


@pytest.fixture
def factory(factory_with):
    return factory_with()
