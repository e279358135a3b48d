"""watchdog SECONDS: process 1 of a container, which ends with stdin or the lease. Each line of stdin is a new lease."""

import _signal as signal  # type: ignore[import-not-found]  # `signal` takes longer to import
import itertools
import sys

signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # reaps orphans
signal.signal(signal.SIGALRM, lambda *_: sys.exit("Its lease ran out."))
for seconds in itertools.chain(sys.argv[1:], sys.stdin):
    signal.alarm(min(int(seconds), 2**31 - 1))
    print("granted", flush=True)
