"""The first code that the loader runs. It makes the guest's modules importable from memory, and starts the relay."""

import binascii
import gc
import marshal
import os
import sys
import time
import zlib
from importlib.machinery import ModuleSpec
from types import ModuleType

_PACKAGE = "_sandbox_rlm"  # not our own name, which the guest may have installed


def main(
    modules: dict[str, bytes], name: str, shut_sockets: bool, is_local: bool, zone: tuple[str, str], attempt: int | None
) -> None:
    gc.disable()  # until the imports are done, which make many objects and no garbage
    if _PACKAGE not in sys.modules:
        _prepare_imports(modules)
    directory = _make_directory(name)
    _provide_time_zone(*zone, directory)
    if shut_sockets:
        try:
            _load("guest.seccomp").shut_sockets()
        except (OSError, ImportError) as error:
            sys.exit(f"Cannot turn the network off ({error}). Use another template or backend, or set network=True.")
    memory = _load("guest.memory").Gauge().known_limit
    ready = _load("protocol.messages").Ready(os.urandom(8).hex(), directory, memory).encode()
    if attempt is None:
        _load("guest.relay.relay").serve(directory, ready)
    _load("guest.attach").attach(directory, attempt, ready)


def load_ahead(modules: dict[str, bytes]) -> ModuleType:
    """For the local backend's warm parent: the imports that `main` would make. Gives the module `preloaded`."""
    _prepare_imports(modules)
    _load("guest.relay.relay")
    for module in ("hashlib", "inspect"):  # The worker imports these in the first step of a call.
        __import__(module)
    return _load("guest.preloaded")


def _prepare_imports(modules: dict[str, bytes]) -> None:
    sys.meta_path.insert(0, _MemoryImporter(modules))
    _load("guest.bytecode").use_shared()


def _load(module: str) -> ModuleType:
    __import__(name := f"{_PACKAGE}.{module}")
    return sys.modules[name]


def _make_directory(name: str) -> str:
    places = [os.environ.get("TMPDIR"), "/var/tmp", os.environ.get("HOME"), "/tmp", "/dev/shm"]  # disks before memory
    failures = []
    for place in filter(None, places):
        directory = os.path.abspath(os.path.join(place, name))
        try:
            os.makedirs(directory, exist_ok=True)
        except OSError as error:
            failures.append(f"{place}: {error.strerror}")
        else:
            return directory
    sys.exit(f"The guest has nowhere to write ({'; '.join(failures)}). Set TMPDIR in env to a writable directory.")


def _provide_time_zone(name: str, rules: str, directory: str) -> None:
    """`TZ` names the host's zone, unless the user set another. A machine that lacks it would silently use UTC."""
    is_known = name != "localtime" and os.access(f"/usr/share/zoneinfo/{name}", os.R_OK)
    if rules and os.environ.get("TZ") == name and not is_known:
        path = os.environ["TZ"] = f"{directory}/zoneinfo/{name}"
        if not os.path.exists(path):  # a later connection may find the disk full
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "wb") as file:
                file.write(zlib.decompress(binascii.a2b_base64(rules)))
        time.tzset()


class _MemoryImporter:
    def __init__(self, modules: dict[str, bytes]) -> None:
        self.modules = modules

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        top, *parts = name.split(".")
        if top == _PACKAGE:
            for file, is_package in (("/".join(parts) + ".py", False), ("/".join([*parts, "__init__.py"]), True)):
                if file in self.modules:
                    return ModuleSpec(name, self, loader_state=file, is_package=is_package)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__file__ = f"sandbox_rlm/{module.__spec__.loader_state}"
        code = marshal.loads(self.modules[module.__spec__.loader_state])
        exec(compile(code, module.__file__, "exec") if isinstance(code, str) else code, vars(module))
