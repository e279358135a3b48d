"""What the guest may read."""

import glob
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator

from sandbox_rlm.backends.base import BackendError
from sandbox_rlm.backends.local.proof import ALTERNATIVES
from sandbox_rlm.cache_location import shared_directory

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
_NOT_SYSTEM = {"/usr/src", "/usr/etc", "/usr/local/src", "/usr/local/etc", "/usr/local/var"}
# Service accounts have these as their home or working directory; they are nobody's project.
_NOT_PRIVATE = {
    f"{base}{name}" or "/" for base in ("", "/usr", "/usr/local") for name in ("", "/bin", "/sbin", "/lib", "/share")
}


class Grants:
    """The files and directory trees the guest may read, by their real paths, and the links that lead to them."""

    def __init__(self, network: bool) -> None:
        if _contains("/dev/shm", os.path.realpath(tempfile.gettempdir())):
            raise BackendError(
                "A local sandbox cannot be kept under /dev/shm, which guests use. Point TMPDIR elsewhere."
            )
        self.links: dict[str, str] = {}
        private = _private_directories()
        hidden = _NOT_SYSTEM.union(private)
        paths = {part for path in self._resolve_all(_system_paths(network)) for part in self._without(path, hidden)}
        for path in self._resolve_all(_python_paths()) - {"/usr", "/usr/local"}:
            for directory, role in private.items():
                if _contains(path, directory):
                    raise BackendError(
                        f"The local sandbox has to read the Python installation at {path}, which would expose {role} "
                        f"({directory}). It needs a virtual environment in a directory of its own, such as .venv. "
                        f"{ALTERNATIVES}"
                    )
            paths.add(path)
        self.shared = shared_directory()
        self.readable = sorted(paths | self._resolve_all([self.shared] if self.shared else []))

    def covers(self, path: str) -> bool:
        return f"{os.path.realpath(path)}/".startswith(tuple(f"{tree}/" for tree in self.readable))

    def _resolve_all(self, paths: Iterable[str]) -> set[str]:
        return {self._resolve("/", os.path.abspath(path)) for path in paths if os.access(path, os.F_OK)}

    def _resolve(self, directory: str, path: str) -> str:
        """The real path of something that exists, noting each link on the way."""
        real = "/" if path.startswith("/") else directory
        for name in filter(None, path.split("/")):
            parent, real = real, os.path.normpath(os.path.join(real, name))
            if os.path.islink(real):
                self.links[real] = os.readlink(real)
                real = self._resolve(parent, self.links[real])
        return real

    def _without(self, path: str, hidden: set[str]) -> Iterator[str]:
        """Cover a tree except for its hidden parts. A grant cannot have exceptions, so this lists their siblings."""
        if path in hidden:
            return
        if not any(_contains(path, directory) for directory in hidden):
            yield path
        elif os.access(path, os.R_OK | os.X_OK):
            for entry in list(os.scandir(path)):
                if entry.is_symlink():
                    self.links[entry.path] = os.readlink(entry.path)
                else:
                    yield from self._without(entry.path, hidden)


def _system_paths(network: bool) -> list[str]:
    paths = f"{_SYSTEM} {_MACOS if sys.platform == 'darwin' else _LINUX} {_NAME_RESOLUTION if network else ''}".split()
    paths += [f"{home}/{name}" for home in _HOMEBREW_HOMES for name in _HOMEBREW.split()]
    paths += [f"{home}/{name}" for homes in _JAVA_HOMES for home in glob.glob(homes) for name in _JAVA.split()]
    if sys.platform == "darwin":
        selected = map(os.path.realpath, _XCODE_LINKS)
        paths += [os.path.dirname(path) for path in selected if path.endswith(".app/Contents/Developer")]
    paths.append("/etc/python{}.{}".format(*sys.version_info))  # Debian's sitecustomize
    return paths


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


def _contains(tree: str, path: str) -> bool:
    return f"{path}/".startswith(f"{tree.rstrip('/')}/")
