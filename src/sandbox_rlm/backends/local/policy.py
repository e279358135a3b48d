"""What the guest may read, and the environment it starts with."""

import os
import site
import sys
import tempfile
from collections.abc import Iterator, Mapping

from sandbox_rlm.backends.base import BackendError

_SYSTEM = """
    /usr /bin /sbin /lib /lib32 /lib64 /nix/store
    /etc/alternatives /etc/fonts /etc/ld.so.cache /etc/ld-musl-x86_64.path /etc/ld-musl-aarch64.path /etc/localtime
    /etc/timezone /etc/locale.alias /etc/os-release /etc/passwd /etc/group /etc/nsswitch.conf /etc/matplotlibrc
    /etc/mime.types /etc/apache2/mime.types /etc/httpd/mime.types /etc/httpd/conf/mime.types /var/cache/fontconfig
    /etc/ssl/certs /etc/ssl/cert.pem /etc/ssl/openssl.cnf /etc/ca-certificates /etc/crypto-policies
    /etc/pki/ca-trust /etc/pki/tls/certs /etc/pki/tls/openssl.cnf /dev/random /dev/urandom
"""
_LINUX = "/proc/cpuinfo /proc/meminfo /proc/stat /sys/devices/system/cpu"
# Not all of /System: /System/Volumes/Data is another way to the home directories.
_MACOS = """
    /System/Library /System/Cryptexes /System/Volumes/Preboot/Cryptexes /Library/Apple /Library/Fonts
    /Library/Developer/CommandLineTools /var/db/dyld /var/db/timezone /var/select /opt/local/lib
"""
_HOMEBREW = "/opt/homebrew" if sys.platform == "darwin" else "/home/linuxbrew/.linuxbrew"
_NAME_RESOLUTION = "/etc/resolv.conf /etc/hosts /etc/host.conf /etc/gai.conf /etc/services /etc/protocols"
# Where images and package managers keep applications, their settings and their data.
_NOT_SYSTEM = {"/usr/src", "/usr/local/src", "/usr/local/etc", "/usr/local/var"}
# Service accounts have these as their home or working directory; they are nobody's project.
_NOT_PRIVATE = {
    f"{base}{name}" or "/" for base in ("", "/usr", "/usr/local") for name in ("", "/bin", "/sbin", "/lib", "/share")
}
_MB_PER_BLAS_THREAD = 512


def readable_paths(network: bool) -> list[str]:
    """The files and directory trees the guest may read, with links resolved."""
    private = _private_directories()
    if _contains("/dev/shm", os.path.realpath(tempfile.gettempdir())):
        raise BackendError("A local sandbox cannot be kept under /dev/shm, which guests use. Point TMPDIR elsewhere.")
    system = f"{_SYSTEM} {_MACOS if sys.platform == 'darwin' else _LINUX} {_NAME_RESOLUTION if network else ''}".split()
    system += [f"{_HOMEBREW}/{name}" for name in ("Cellar", "lib", "opt")]
    system.append("/etc/python{}.{}".format(*sys.version_info))  # Debian's sitecustomize
    hidden = _NOT_SYSTEM.union(private)
    paths = {part for path in _existing(system) for part in _without(path, hidden)}
    for path in _existing(_python_paths()) - {"/usr", "/usr/local"}:
        for directory, role in private.items():
            if _contains(path, directory):
                raise BackendError(
                    f"The local sandbox has to read the Python installation at {path}, which would expose {role} "
                    f"({directory}). Use a virtual environment in a directory of its own, such as .venv, "
                    'or use backend="e2b" or backend="superserve".'
                )
        paths.add(path)
    return sorted(paths)


def guest_environment(directory: str, memory_mb: int, chosen: Mapping[str, str]) -> dict[str, str]:
    # BLAS reserves buffers for every core, which on a large machine would use up the cap at import.
    threads = max(1, min(os.cpu_count() or 1, memory_mb // _MB_PER_BLAS_THREAD))
    env = {
        "PATH": f"{os.path.dirname(sys.executable)}:/usr/local/bin:/usr/bin:/bin",
        "HOME": f"{directory}/home",
        "TMPDIR": f"{directory}/tmp",
        "USER": "sandbox",
        "LANG": "en_US.UTF-8" if sys.platform == "darwin" else "C.UTF-8",
        "OMP_NUM_THREADS": str(threads),
    }
    if _has_user_site():
        env["PYTHONUSERBASE"] = site.getuserbase()
    return {**env, **loader_environment(), **chosen}


def loader_environment() -> dict[str, str]:
    """What a Python built without a run path needs in order to find its own shared library."""
    directory = f"{sys.base_prefix}/lib"
    searched = _existing(os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    return {"LD_LIBRARY_PATH": directory} if os.path.realpath(directory) in searched else {}


def _has_user_site() -> bool:
    return bool(site.ENABLE_USER_SITE) and os.path.isdir(site.getusersitepackages())


def _python_paths() -> list[str]:
    # Of sys.path, only what an installer filled: the rest is the project and the sources of editable installs.
    paths = [path for path in map(str, sys.path) if os.path.basename(path) in ("site-packages", "dist-packages")]
    for prefix in {sys.prefix, sys.exec_prefix, sys.base_prefix, sys.base_exec_prefix}:
        shared_with_user_data = os.path.basename(prefix) == ".local"
        paths += [f"{prefix}/bin", f"{prefix}/lib"] if shared_with_user_data else [prefix]
    return [*paths, sys.executable]


def _private_directories() -> dict[str, str]:
    import pwd

    roles = {tempfile.gettempdir(): "the temporary directory"}
    try:
        directory = os.getcwd()
    except FileNotFoundError:
        directory = "/"
    roles[directory] = "the working directory"
    while (directory := os.path.dirname(directory)) != "/":
        if any(os.path.exists(f"{directory}/{marker}") for marker in (".git", "pyproject.toml")):
            roles[directory] = "the project"
    roles[os.path.expanduser("~")] = "the home directory"
    try:  # noqa: SIM105
        roles[pwd.getpwuid(os.getuid()).pw_dir] = "the home directory"
    except KeyError:
        pass  # Containers often run under a user id that has no entry.
    return {real: role for path, role in roles.items() if (real := os.path.realpath(path)) not in _NOT_PRIVATE}


def _without(path: str, hidden: set[str]) -> Iterator[str]:
    """Cover a tree except for its hidden parts. A grant cannot have exceptions, so this lists their siblings."""
    if path in hidden:
        return
    if not any(_contains(path, directory) for directory in hidden):
        yield path
    elif os.access(path, os.R_OK | os.X_OK):
        for entry in list(os.scandir(path)):
            if not entry.is_symlink():
                yield from _without(entry.path, hidden)


def _existing(paths: list[str]) -> set[str]:
    return {os.path.realpath(path) for path in paths if os.path.exists(path)}


def _contains(tree: str, path: str) -> bool:
    return f"{path}/".startswith(f"{tree.rstrip('/')}/")
