"""pod_init BYTES PROCESSES: process 1 of the guest's container. It starts Python for each `pod_client` that asks.

Whatever `kubectl exec` starts is outside the socket filter, and a guest could take over such a process of its own
user. So `exec` goes to a second container, and everything in this one descends from here, filter and all.
"""

import contextlib
import os
import resource
import signal
import socket
import sys
import threading


def serve(client: socket.socket) -> None:
    _, streams, _, _ = socket.recv_fds(client, 1, 3)
    arguments = client.makefile("rb").read().split(b"\0")
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    if child := os.fork():
        client.send(bytes([os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) % 256]))
        return
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    for kind, limit in zip((resource.RLIMIT_DATA, resource.RLIMIT_NPROC), map(int, sys.argv[1:]), strict=True):
        if limit:
            with contextlib.suppress(ValueError):  # the node's own limit is lower
                resource.setrlimit(kind, (limit, limit))
    os.execv(sys.executable, [sys.executable, *map(os.fsdecode, arguments)])


def exit_when_deleted() -> None:
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid:  # only a sender outside the container has no id
        pass
    os._exit(0)


listener = socket.socket(socket.AF_UNIX)
listener.bind("\0sandbox-rlm")
listener.listen()
for log in (1, 2):  # or the guest could write to the pod's log through /proc
    os.dup2(os.open(os.devnull, os.O_WRONLY), log)
signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # reaps orphans
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGINT])
threading.Thread(target=exit_when_deleted, daemon=True).start()
while True:
    with contextlib.suppress(OSError), listener.accept()[0] as client:
        if not os.fork():
            try:
                serve(client)
            finally:
                os._exit(1)
