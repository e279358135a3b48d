"""What a guest is given: the files that it may read, and the variables that it starts with.

Theory of operation. A guest may read libraries and programs, and nothing that only lies beside them, since that is
where people keep credentials. So the lists here name what is allowed. The home, working and project directories and the
cache are cut out of any tree that holds them. A Python installation that cannot be granted without them is refused.
"""

import copy
import glob
import os
import site
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping

from sandbox_rlm.backends.base import BackendError
from sandbox_rlm.backends.local.proof import ALTERNATIVES
from sandbox_rlm.cache import BYTECODE_VARIABLE, cache_directory, site_directories

# Nothing in /etc that can hold a credential, such as gitconfig, pip.conf, npmrc or Maven's settings.
_SYSTEM = """
    /usr /bin /sbin /lib /lib32 /lib64 /nix/store
    /etc/alternatives /etc/fonts /etc/ld.so.cache /etc/ld-musl-x86_64.path /etc/ld-musl-aarch64.path /etc/localtime
    /etc/timezone /etc/locale.alias /etc/os-release /etc/passwd /etc/group /etc/nsswitch.conf /etc/matplotlibrc
    /etc/mime.types /etc/apache2/mime.types /etc/httpd/mime.types /etc/httpd/conf/mime.types /var/cache/fontconfig
    /etc/ssl/certs /etc/ssl/cert.pem /etc/ssl/openssl.cnf /etc/ca-certificates /etc/crypto-policies
    /etc/pki/ca-trust /etc/pki/tls/certs /etc/pki/tls/openssl.cnf /dev/random /dev/urandom
    /etc/debian_version /etc/lsb-release /etc/redhat-release /etc/manpath.config /etc/maven/m2.conf /etc/maven/logging
    /etc/magic /etc/papersize /etc/groff /etc/texmf /var/lib/texmf /var/lib/ghostscript
    /etc/ImageMagick-6 /etc/ImageMagick-7 /etc/R/ldpaths /etc/R/Renviron /etc/R/Makeconf /etc/R/repositories
"""
# Libraries size their thread pools and caches from these.
_LINUX = """
    /proc/cpuinfo /proc/meminfo /proc/stat /sys/devices/system/cpu /sys/fs/cgroup/cpu.max /sys/fs/cgroup/memory.max
    /sys/fs/cgroup/cpu/cpu.cfs_quota_us /sys/fs/cgroup/cpu/cpu.cfs_period_us /sys/fs/cgroup/memory/memory.limit_in_bytes
"""
# Debian and Red Hat keep parts of Java in /etc, beside its passwords for remote management and proxies.
_JAVA_HOMES = ("/etc/java-*", "/etc/java/*/*/conf", "/etc/java/*/*/lib")
_JAVA = """
    jvm-amd64.cfg jvm-arm64.cfg logging.properties security/java.security security/java.policy security/default.policy
    security/policy security/nss.cfg security/blocked.certs security/public_suffix_list.dat
"""
# Not all of /System: /System/Volumes/Data is another way to the home directories.
_MACOS = """
    /System/Library /System/Cryptexes /System/Volumes/Preboot/Cryptexes /Library/Apple /Library/Fonts
    /Library/Developer/CommandLineTools /Applications/Xcode.app /Library/Preferences/com.apple.dt.Xcode.plist
    /Library/Java/JavaVirtualMachines /var/db/dyld /var/db/timezone /var/select /opt/local/bin /opt/local/lib
    /opt/local/libexec/openssl3/lib
"""
# /usr/bin/git and its like run from the Xcode that these lead to, whatever its name.
_XCODE_LINKS = ("/var/select/developer_dir", "/var/db/xcode_select_link")
_HOMEBREW_HOMES = ("/opt/homebrew", "/usr/local", "/home/linuxbrew/.linuxbrew")
_HOMEBREW = """
    Cellar bin lib opt share etc/ca-certificates etc/fonts
    etc/openssl@3/cert.pem etc/openssl@3/certs etc/openssl@3/openssl.cnf
"""
_NAME_RESOLUTION = "/etc/resolv.conf /etc/hosts /etc/host.conf /etc/gai.conf /etc/services /etc/protocols"
# Where images and package managers keep applications, their settings and their data.
_NOT_SYSTEM = {
    f"{base}/{name}" for base in ("/usr", "/usr/local") for name in ("src", "etc", "var", "pip.conf", "conda-meta")
}
# The libraries of a Python installation or environment. Beside them lie pip.conf, .condarc, conda-meta, the scripts
# of etc/conda, checkouts under src and other environments. The last line is that of a macOS framework.
_ENVIRONMENT = """
    pyvenv.cfg lib lib32 lib64 libexec include share opt fonts man nltk_data etc/fonts targets nvvm
    ssl/cacert.pem ssl/cert.pem ssl/certs ssl/openssl.cnf compiler_compat x86_64-conda-linux-gnu aarch64-conda-linux-gnu
    Python Python3 PythonT Resources Frameworks Headers
"""
# Service accounts have these as their home or working directory; they are nobody's project.
_NOT_PRIVATE = {
    f"{base}{name}" or "/" for base in ("", "/usr", "/usr/local") for name in ("", "/bin", "/sbin", "/lib", "/share")
}
_MB_PER_BLAS_THREAD = 512
_MACOS_VARIABLES = {
    # Workers are forked, and Objective-C aborts a forked process that is the first to use one of its classes.
    "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",
    # With any proxy variable set, urllib does not ask the system for proxies, which is unsafe after a fork.
    "NO_PROXY": "localhost",
    # matplotlib would choose its Cocoa backend, which aborts the process when it cannot reach the window server.
    "MPLBACKEND": "agg",
    "LANG": "en_US.UTF-8",
}


def python() -> str:
    """Started as ../.venv/bin/python, Python keeps the dots, and so a path through a directory that guests lack."""
    return os.path.abspath(sys.executable)


class Grants:
    """The files and directory trees the guest may read, by their real paths, and the links that lead to them."""

    def __init__(self, network: bool) -> None:
        if _contains("/dev/shm", os.path.realpath(tempfile.gettempdir())):
            raise BackendError(
                "A local sandbox cannot be kept under /dev/shm, which guests use. Point TMPDIR elsewhere."
            )
        self.links: dict[str, str] = {}
        self._program_directories: set[str] = set()
        self._times: dict[str, int | None] = {}  # of the directories that were looked in, from just before
        self._premises = _premises()
        private = _private_directories()
        prefixes = self._resolve_all({sys.prefix, sys.exec_prefix, sys.base_prefix, sys.base_exec_prefix})
        prefixes -= {"/usr", "/usr/local"}
        sites = self._resolve_all(site_directories())
        hidden = _NOT_SYSTEM | {*private, str(cache_directory())}
        not_system = hidden | set(filter(_is_environment_under_usr, prefixes))
        paths = self._cover(_system_paths(network), not_system) | self._cover([*sites, python()], hidden)
        for prefix in prefixes:
            # ~/.local is also where the user's applications keep their data.
            names = ["lib"] if os.path.basename(prefix) == ".local" else _ENVIRONMENT.split()
            trees = self._resolve_all(f"{prefix}/{name}" for name in names)
            _refuse_to_expose(private, trees if names == ["lib"] else {prefix, *trees})
            paths |= self._cover(trees, hidden)
            for directory in self._resolve_all([f"{prefix}/bin", f"{prefix}/sbin"]):
                paths.update(self._programs_in(directory))
        _refuse_to_expose(private, sites)
        self.readable = sorted(paths)
        self._trees = tuple(f"{tree}/" for tree in paths)

    def is_current(self) -> bool:
        """Whether working them out again would give the same. This takes a tenth of the time."""
        return self._premises == _premises() and all(_changed_at(path) == time for path, time in self._times.items())

    def with_cached(self, *directories: str | None) -> "Grants":
        """A copy that also has the parts of the cache that are meant for one guest."""
        grants = copy.copy(self)
        grants.links, grants._times = dict(self.links), dict(self._times)
        grants.readable = sorted({*self.readable, *grants._resolve_all(filter(None, directories))})
        return grants

    def covers(self, path: str) -> bool:
        """Whether the guest can read the file, or the programs in the directory."""
        real = os.path.realpath(path)
        return real in self._program_directories or f"{real}/".startswith(self._trees)

    def _cover(self, paths: Iterable[str], hidden: set[str]) -> set[str]:
        return {part for path in self._resolve_all(paths) for part in self._without(path, hidden)}

    def _programs_in(self, directory: str) -> list[str]:
        self._program_directories.add(directory)
        self._look_in(directory)
        entries = [entry for entry in os.scandir(directory) if entry.name != "__pycache__"]
        links = [entry.path for entry in entries if entry.is_symlink()]
        programs = [entry.path for entry in entries if _is_program(entry)]
        if len(links) + len(programs) == len(entries):
            return [directory]  # Each grant costs time at every start.
        self.links |= {link: os.readlink(link) for link in links}
        return programs

    def _resolve_all(self, paths: Iterable[str]) -> set[str]:
        absolute = [os.path.abspath(path) for path in paths]
        for path in absolute:
            self._look_in(os.path.dirname(path))
        return {self._resolve("/", path) for path in absolute if os.access(path, os.F_OK)}

    def _look_in(self, directory: str) -> None:
        if directory not in self._times:
            self._times[directory] = _changed_at(directory)

    def _resolve(self, directory: str, path: str) -> str:
        """The real path of something that exists, noting each link on the way."""
        real = "/" if path.startswith("/") else directory
        for name in filter(None, path.split("/")):
            parent, real = real, os.path.normpath(os.path.join(real, name))
            self._look_in(parent)
            if os.path.islink(real):
                self.links[real] = os.readlink(real)
                real = self._resolve(parent, self.links[real])
        return real

    def _without(self, path: str, hidden: set[str]) -> Iterator[str]:
        """Cover a tree except for its hidden parts. A grant cannot have exceptions, so this lists their siblings."""
        if path in hidden:
            return
        inside = f"{path.rstrip('/')}/"
        if not any(directory.startswith(inside) for directory in hidden):
            yield path
        elif os.access(path, os.R_OK | os.X_OK):
            self._look_in(path)
            for entry in list(os.scandir(path)):
                if entry.is_symlink():
                    self.links[entry.path] = os.readlink(entry.path)
                else:
                    yield from self._without(entry.path, hidden)


def check_mount(name: str, source: str, root: str) -> None:
    if _contains(source, root):
        raise BackendError(
            f"mounts[{name!r}] holds the temporary directory, and so the files of every local sandbox. "
            "Mount a directory inside it, or point TMPDIR elsewhere."
        )


def guest_environment(
    directory: str, memory_mb: int, grants: Grants, chosen: Mapping[str, str], bytecode: str | None = None
) -> dict[str, str]:
    threads = thread_count(memory_mb)
    env = {
        "PATH": _search_path(grants),
        "HOME": f"{directory}/home",
        "TMPDIR": f"{directory}/tmp",
        "USER": "sandbox",
        "LANG": "C.UTF-8",
        "OMP_NUM_THREADS": str(threads),
        # DuckDB takes its limits from these, and so spills to disk at the cap. Without them it reads
        # /proc/self/cgroup, which no grant can cover.
        "SLURM_CPUS_ON_NODE": str(threads),
        "SLURM_MEM_PER_NODE": str(memory_mb),
        # The machine's settings for git can hold credentials, and git stops if it sees them but cannot read them.
        "GIT_CONFIG_NOSYSTEM": "1",
        "GIT_ATTR_NOSYSTEM": "1",
    }
    if bytecode:
        env[BYTECODE_VARIABLE] = bytecode
    if sys.platform == "darwin":
        env |= _MACOS_VARIABLES
    if site.ENABLE_USER_SITE and os.path.isdir(site.getusersitepackages()):
        env["PYTHONUSERBASE"] = site.getuserbase()
    return {**env, **loader_environment(), **chosen}


def thread_count(memory_mb: int) -> int:
    """BLAS reserves buffers for every core, which on a large machine would use up the cap at import."""
    return max(1, min(os.cpu_count() or 1, memory_mb // _MB_PER_BLAS_THREAD))


def loader_environment() -> dict[str, str]:
    """What a Python built without a run path needs in order to find its own shared library."""
    directory = f"{sys.base_prefix}/lib"
    searched = map(os.path.realpath, filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")))
    return {"LD_LIBRARY_PATH": directory} if os.path.realpath(directory) in searched else {}


def _search_path(grants: Grants) -> str:
    """This Python first, then whatever the guest can read of the host's PATH, such as /usr/local/go/bin."""
    inherited = [path for path in os.get_exec_path() if os.path.isabs(path) and grants.covers(path)]
    directories = [os.path.dirname(python()), *inherited, "/usr/local/bin", "/usr/bin", "/bin"]
    return ":".join(dict.fromkeys(directories))


def _premises() -> object:
    """All that grants depend on, apart from what is on the disk."""
    prefixes = sys.prefix, sys.exec_prefix, sys.base_prefix, sys.base_exec_prefix
    return prefixes, python(), site_directories(), cache_directory(), _private_directories()


def _changed_at(directory: str) -> int | None:
    try:
        return os.stat(directory).st_ctime_ns
    except OSError:
        return None


def _system_paths(network: bool) -> list[str]:
    paths = f"{_SYSTEM} {_MACOS if sys.platform == 'darwin' else _LINUX} {_NAME_RESOLUTION if network else ''}".split()
    paths += [f"{home}/{name}" for home in _HOMEBREW_HOMES for name in _HOMEBREW.split()]
    paths += [f"{home}/{name}" for homes in _JAVA_HOMES for home in glob.glob(homes) for name in _JAVA.split()]
    if sys.platform == "darwin":
        selected = map(os.path.realpath, _XCODE_LINKS)
        paths += [os.path.dirname(path) for path in selected if path.endswith(".app/Contents/Developer")]
    paths.append("/etc/python{}.{}".format(*sys.version_info))  # Debian's sitecustomize
    return paths


def _is_program(entry: os.DirEntry[str]) -> bool:
    """People export keys in an environment's activation scripts, and some make those executable."""
    return entry.is_file(follow_symlinks=False) and os.access(entry, os.X_OK) and "activate" not in entry.name.lower()


def _is_environment_under_usr(prefix: str) -> bool:
    """Such a one would otherwise be granted whole, as a part of the system."""
    return _contains("/usr", prefix) and any(
        os.path.exists(f"{prefix}/{each}") for each in ("pyvenv.cfg", "conda-meta")
    )


def _refuse_to_expose(private: dict[str, str], trees: set[str]) -> None:
    for tree in sorted(trees):
        for directory, role in private.items():
            if _contains(tree, directory):
                raise BackendError(
                    f"The local sandbox has to read the Python installation at {tree}, which would expose {role} "
                    f"({directory}). It needs a virtual environment in a directory of its own, such as .venv. "
                    f"{ALTERNATIVES}"
                )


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


def _contains(tree: str, path: str) -> bool:
    return f"{path}/".startswith(f"{tree.rstrip('/')}/")
