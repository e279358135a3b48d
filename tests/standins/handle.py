"""The test's end of a stand-in. The servers live in another process, so they add no threads or sockets to this one."""

import json
import subprocess
import sys
import threading
from pathlib import Path

PROJECT = Path(__file__).parents[2]


class StandIn:
    """A running "e2b" or "superserve". Apply `env` before the SDK's first call."""

    def __init__(self, name):
        self.name = name
        self._lock = threading.Lock()
        self._server = subprocess.Popen(
            [sys.executable, "-m", "tests.standins.server", name],
            cwd=PROJECT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # A signal to the tests' process group must leave it alive to clean up.
        )
        self.api_key, self.env = self._receive()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def close(self):
        """Delete every sandbox and stop the servers."""
        with self._server:
            self._server.terminate()

    def set(self, **switches):
        """Change any of `switches.Switches`."""
        self._call("set", switches)

    def set_or_skip(self, **switches):
        """For switches that this computer's kernel may not allow."""
        import pytest  # Not at the top, where the servers' process would import it too.

        self.set(**switches)
        if not self._call("can_run_guests"):
            pytest.skip(f"this computer cannot make a guest with {switches}")

    def reset(self):
        """Go back to default switches, with no faults, history, sandboxes or snapshots."""
        self._call("reset")

    def sandboxes(self):
        """Those that exist, oldest first: id, template, metadata, state, root, pids, settings, the create request."""
        return self._call("sandboxes")

    def snapshots(self):
        """The names of those that exist."""
        return self._call("snapshot_names")

    def requests(self):
        """In order of arrival: op, sandbox, status (None while unanswered) and, on the control plane, body."""
        return self._call("requests")

    def stats(self):
        """bytes_in and bytes_out on the wire, sandboxes created on request, and the peak alive at once."""
        return self._call("stats")

    def fail(self, op, status=500, times=1, after_effect=False, delay=0):
        """Spoil the next `times` requests for `op`, or all of them if None. See `faults.Fault`."""
        self._call("fail", op, status, times, after_effect, delay)

    def drop_streams(self, sandbox_id=None):
        """Cut every open process stream, of one sandbox or of all. For a cut in mid-line, fail "output"."""
        self._call("drop_streams", sandbox_id)

    def silence_streams(self, sandbox_id=None):
        """Leave those streams connected, but carry nothing more. Their processes' writes block in the end."""
        self._call("silence_streams", sandbox_id)

    def expire(self, sandbox_id):
        """End a sandbox's lease now."""
        self._call("expire", sandbox_id)

    def pause(self, sandbox_id):
        """Pause a sandbox, as its owner can from the provider's console."""
        self._call("suspend", sandbox_id)

    def plant(self, metadata, age=0):
        """Add a sandbox with no process and no lease, created `age` seconds ago, and return its id."""
        return self._call("plant", dict(metadata), age)

    def saw(self, text):
        """Whether `text` was in anything that a guest could see. Needs the `record` switch."""
        return self._call("saw", text)

    def logged(self, text):
        """Whether the provider's own logs would hold `text`: commands, paths, tags, and E2B's unary requests."""
        return self._call("logged", text)

    def reach(self, sandbox_id, host, port=443):
        """What a connection from the guest would meet: "connected", "lookup times out" or "accepted, then closed"."""
        return self._call("reach", sandbox_id, host, port)

    def _call(self, method, *arguments):
        with self._lock:
            print(json.dumps([method, arguments]), file=self._server.stdin, flush=True)
            return self._receive()

    def _receive(self):
        line = self._server.stdout.readline()
        error, result = json.loads(line) if line else ("its process has ended", None)
        if error:
            raise RuntimeError(f"The {self.name} stand-in failed: {error}")
        return result
