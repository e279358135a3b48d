import os
import platform
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from sandbox_rlm.guest import seccomp

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="seccomp is part of Linux")

PRELUDE = """
import ctypes, errno, socket, subprocess, sys, threading
from elsewhere import seccomp

def denied(action, *arguments):
    try:
        action(*arguments)
    except PermissionError:
        return True
    return False
"""


@pytest.fixture
def run(tmp_path):
    """Run code in a new process, with the module under another package name and only the standard library."""
    (tmp_path / "elsewhere").mkdir()
    shutil.copy(seccomp.__file__, tmp_path / "elsewhere")

    def run(code):
        done = subprocess.run(
            [sys.executable, "-S", "-c", PRELUDE + code], cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_only_unix_sockets_remain(run):
    run("""
socket.socket().close()
seccomp.shut_sockets()
for family in (socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK, socket.AF_PACKET, socket.AF_VSOCK):
    assert denied(socket.socket, family, socket.SOCK_DGRAM), family
assert denied(socket.socketpair, socket.AF_TIPC)
socket.socket(socket.AF_UNIX).close()
socket.socketpair()
""")


def test_descendants_and_threads_already_running_are_covered(run):
    run("""
shut, seen = threading.Event(), []
thread = threading.Thread(target=lambda: (shut.wait(), seen.append(denied(socket.socket))))
thread.start()
seccomp.shut_sockets()
shut.set()
thread.join()
assert seen == [True]
child = subprocess.run([sys.executable, "-c", "import socket; socket.socket()"], capture_output=True)
assert b"PermissionError" in child.stderr
""")


def test_io_uring_and_x32_are_denied(run):
    run("""
seccomp.shut_sockets()
assert denied(seccomp.call, "io_uring_setup", 1, bytes(120))
libc = ctypes.CDLL(None, use_errno=True)
assert libc.syscall(0x40000000 | 41, 2, 1, 0) == -1 and ctypes.get_errno() == errno.EPERM
""")


@pytest.mark.parametrize(("verdict", "reason"), [("ABSENT", "not implemented"), ("PRETEND", "does not enforce")])
def test_a_filter_that_does_not_take_is_reported(run, verdict, reason):
    message = run(f"""
seccomp.install(seccomp.always(seccomp.{verdict}, "seccomp"))
try:
    seccomp.shut_sockets()
except OSError as error:
    print(error)
""")
    assert "Cannot turn the network off" in message
    assert reason in message


def verdict_of(code, arch, number, *arguments):
    """Interpret a filter, so that the other architecture's is tested too."""
    data = struct.pack("IIQ6Q", number, arch, 0, *arguments, *[0] * (6 - len(arguments)))
    program, position, register = list(struct.iter_unpack("HBBI", code)), 0, 0
    while True:
        operation, if_true, if_false, operand = program[position]
        position += 1
        match operation:
            case 0x20:
                (register,) = struct.unpack_from("I", data, operand)
            case 0x54:
                register &= operand
            case 0x15:
                position += if_true if register == operand else if_false
            case 0x35:
                position += if_true if register >= operand else if_false
            case _:
                return operand


@pytest.mark.parametrize(("machine", "arch", "socket"), [(0, 0xC000003E, 41), (1, 0xC00000B7, 198)])
def test_rules_are_assembled_for_both_architectures(monkeypatch, machine, arch, socket):
    monkeypatch.setattr(seccomp, "_machine", lambda: machine)
    rules = [*seccomp.always(seccomp.DENY, "chmod"), *seccomp.only("socket", [seccomp.equals(0, 1), (1, 0xF, 2)])]
    code = seccomp._assemble(rules, seccomp.ABSENT)
    assert verdict_of(code, arch, socket, 1, 0x802) == seccomp.ALLOW
    assert verdict_of(code, arch, socket, 1, 1) == seccomp.DENY
    assert verdict_of(code, arch, socket, 2, 2) == seccomp.DENY
    assert verdict_of(code, arch, 0) == seccomp.ALLOW
    assert verdict_of(code, arch, 463) == seccomp.ABSENT
    assert verdict_of(code, 0x40000003, 0) == seccomp.DENY


@pytest.mark.parametrize(
    ("machine", "header"), [(0, "x86_64-linux-gnu/asm/unistd_64.h"), (1, "asm-generic/unistd.h")], ids=str
)
def test_numbers_match_the_kernel_headers(machine, header):
    path = Path("/usr/include", header)
    if not path.exists():
        pytest.skip("the kernel headers are not installed")
    known = {name: int(number) for name, number in re.findall(r"#define __NR(?:3264)?_(\w+)\s+(\d+)", path.read_text())}
    for name, numbers in seccomp._NUMBERS.items():
        if (numbers[machine] or 0) <= max(known.values()):
            assert numbers[machine] == known.get(name), name


def test_other_processors_are_refused(monkeypatch):
    monkeypatch.setattr(os, "uname", lambda: platform.uname_result("Linux", "", "", "", "riscv64"))
    with pytest.raises(OSError, match="x86-64 or arm64"):
        seccomp.call("prctl")
