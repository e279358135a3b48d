"""Finding another process that is writing a file, on a kernel that grants no leases."""

import errno
import subprocess
import sys

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="it looks in /proc")
def test_a_writer_is_found_without_leases(tmp_path, monkeypatch):
    from sandbox_rlm.guest.worker import writers

    def refuse(*_):
        raise OSError(errno.EINVAL, "as under gVisor")

    monkeypatch.setattr(writers.fcntl, "fcntl", refuse)
    with (tmp_path / "report").open("w") as file:
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=file)
    with child:
        assert writers.is_open_elsewhere(file.name, is_likely=True)
    assert not writers.is_open_elsewhere(file.name, is_likely=True)
