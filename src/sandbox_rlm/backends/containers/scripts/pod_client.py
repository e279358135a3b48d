"""pod_client ARGUMENT...: have `pod_init` run Python with the arguments and these streams, and exit as that does."""

import os
import socket
import sys
import time

server = socket.socket(socket.AF_UNIX)
give_up = time.monotonic() + 10
while server.connect_ex("\0sandbox-rlm"):
    if time.monotonic() > give_up:
        sys.exit(255)
    time.sleep(0.02)
socket.send_fds(server, [b"."], [0, 1, 2])
server.sendall(b"\0".join(map(os.fsencode, sys.argv[1:])))
server.shutdown(socket.SHUT_WR)
sys.exit(ord(server.recv(1) or b"\xff"))
