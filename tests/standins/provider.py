"""What both clouds have in common: the sandboxes, their guests, and the orders a test can give."""

import asyncio
import dataclasses
import json
import secrets
import time
from collections import defaultdict
from datetime import UTC, datetime

from .faults import Fault, Faults, Refusal, require
from .gateway import ENTRY, Gateway
from .images import search_path
from .link import Link
from .machine import Machine
from .process import Stream
from .snapshots import Snapshot
from .switches import Switches


def timestamp(seconds):
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


class Provider:
    """A subclass adds `open`, `addressee`, `admit`, `error_body`, `end_lease`, `interrupt` and `firewall_verdict`."""

    key_prefix: str
    default_template: str
    templates_without_python: frozenset[str]
    quota_refusal: tuple
    keeps_dead_subscribers: bool
    """It never learns that the client of a silenced stream has gone, so the process's writes block for good."""

    def __init__(self, scratch):
        self.scratch = scratch
        self.api_key = self.key_prefix + secrets.token_hex(20)
        self.link = Link(self)
        self.gateway = Gateway(self)
        self.machines = {}
        self.snapshots = {}
        self._sweeps = []
        self._deletions = {}
        self._forget()
        self.set({})

    def _forget(self):
        self.switches = Switches()
        self.counters = dict.fromkeys(["bytes_in", "bytes_out", "created", "peak"], 0)
        self.faults = Faults()
        self.log = []
        self._seen = defaultdict(bytearray)
        self._next_create = 0
        self._streams = {}
        self._logged = set()

    # Orders from the test, documented on `StandIn`.

    def set(self, switches):
        self.switches = dataclasses.replace(self.switches, **switches)
        search_path(self.scratch, self.switches.python)  # Built now, so that no lease is spent on it.

    async def can_run_guests(self):
        try:
            machine = self._add(self.default_template, {}, {}, {})
        except OSError:
            return False
        try:
            process = await self.start(machine, ["/bin/sh", "-c", "exit 0"], {})
            return await process.ended == 0
        except OSError:
            return False
        finally:
            await self.delete(machine)

    async def reset(self):
        self.drop_streams()
        self._forget()
        await asyncio.gather(*map(self.delete, list(self.machines.values())))
        for snapshot_id in list(self.snapshots):
            self.delete_snapshot(snapshot_id)
        while self._sweeps:
            await self._sweeps.pop()

    def sandboxes(self):
        return [machine.describe() for machine in self.machines.values()]

    def snapshot_names(self):
        return [snapshot.name for snapshot in self.snapshots.values()]

    def requests(self):
        return self.log

    def stats(self):
        return self.counters

    def fail(self, op, *fault):
        self.faults.plan(op, Fault(*fault))

    def drop_streams(self, sandbox_id=None):
        for stream in self._streams_of(sandbox_id):
            stream.cut()

    def silence_streams(self, sandbox_id=None):
        for stream in self._streams_of(sandbox_id):
            stream.process.silenced = True

    def _streams_of(self, sandbox_id):
        return [stream for stream, machine in self._streams.items() if sandbox_id in (None, machine.id)]

    async def expire(self, sandbox_id):
        self.end_lease(self.machines[sandbox_id])
        if sandbox_id in self._deletions:
            await self._deletions[sandbox_id]

    def suspend(self, sandbox_id):
        self.pause(self.machines[sandbox_id])

    def plant(self, metadata, age):
        machine = self._add(self.default_template, metadata, {}, {})
        machine.created -= age
        return machine.id

    def saw(self, text):
        if not self.switches.record:
            raise ValueError("saw() needs set(record=True)")
        return any(text.encode() in seen for seen in self._seen.values())

    def logged(self, text):
        return any(text.encode() in entry for entry in self._logged)

    def reach(self, sandbox_id, host, port):
        return self.firewall_verdict(self.machines[sandbox_id], host, port)

    # Sandboxes.

    def existing(self, tags=None):
        """Those that carry all of `tags`, newest first."""
        machines = [machine for machine in self.machines.values() if machine.state != "deleting"]
        tagged = [machine for machine in machines if (tags or {}).items() <= machine.metadata.items()]
        return sorted(tagged, key=lambda machine: -machine.created)

    def running(self):
        return [machine for machine in self.existing() if machine.state == "running"]

    def lookup(self, sandbox_id):
        return None if sandbox_id in self._deletions else self.machines.get(sandbox_id)

    def create(self, request, template, metadata, env):
        self._limit_rate()
        self.require_room()
        machine = self._add(template, metadata, env, request[ENTRY]["body"])
        self.counters["created"] += 1
        self.write_log(*metadata.values(), *env)  # Of the environment, only the names.
        self.record("create", json.dumps(machine.request, ensure_ascii=False).encode())
        request[ENTRY]["sandbox"] = machine.id
        return machine

    def require_room(self):
        """For one more running sandbox."""
        if self.switches.quota is not None and len(self.running()) >= self.switches.quota:
            raise Refusal(429, *self.quota_refusal)

    def _limit_rate(self):
        """A token bucket that holds one second's worth."""
        if rate := self.switches.creates_per_second:
            now = time.monotonic()
            if self._next_create - now > max(0, 1 - 1 / rate):
                raise Refusal(429, "Rate limit exceeded", headers={"Retry-After": "1"})
            self._next_create = max(self._next_create, now) + 1 / rate

    def _add(self, template, metadata, env, body):
        path = search_path(self.scratch, None if template in self.templates_without_python else self.switches.python)
        machine = Machine(secrets.token_hex(10), self.scratch, path, template, metadata, env, body, self.switches)
        self.machines[machine.id] = machine
        self.counters["peak"] = max(self.counters["peak"], len(self.existing()))
        return machine

    async def create_copy(self, request, snapshot, metadata, env):
        machine = self.create(request, snapshot.id, metadata, snapshot.env | env)
        machine.former_root = snapshot.former_root
        await snapshot.copy_to(machine.root)
        return machine

    async def take_snapshot(self, machine, snapshot_id, name):
        require(machine.state == "running", "the sandbox is not running", 409)
        self.delete_snapshot(snapshot_id)
        snapshot = self.snapshots[snapshot_id] = Snapshot(snapshot_id, name, machine)
        await snapshot.taken
        return snapshot

    def delete_snapshot(self, snapshot_id):
        if snapshot := self.snapshots.pop(snapshot_id, None):
            self._sweeps.append(asyncio.create_task(snapshot.delete()))  # A provider answers before the files are gone.

    def pause(self, machine):
        machine.pause()
        self._interrupt_streams(machine, "paused")

    def delete(self, machine):
        """Clients lose it at once. It leaves `sandboxes()` when nothing is left of it, which the result awaits."""

        async def destroy():
            await machine.destroy()
            del self.machines[machine.id], self._deletions[machine.id]

        if machine.state != "deleting":
            machine.state = "deleting"
            machine.set_timer(None)
            self._interrupt_streams(machine, "deleted")
            self._deletions[machine.id] = asyncio.create_task(destroy())
        return self._deletions[machine.id]

    # Guests.

    def record(self, source, data):
        if self.switches.record:
            self._seen[source] += data

    def write_log(self, *texts):
        """What the real service's own logs would keep."""
        self._logged.update(text if isinstance(text, bytes) else text.encode() for text in texts)

    async def start(self, machine, arguments, env, stdin=True):
        self.record("commands", "\0".join([*arguments, *map("=".join, env.items())]).encode())
        self.write_log(*arguments)
        if machine.former_root:  # A real copy has its source's paths.
            arguments = [each.replace(machine.former_root, str(machine.root)) for each in arguments]
        return await machine.start(arguments, env, stdin, lambda: self.switches.chunk)

    async def write_stdin(self, process, data):
        self.record(process.pid, data)
        await process.write(data)

    def write_file(self, machine, path, data):
        self.record("files", path.encode() + b"\0" + data)
        self.write_log(path)
        machine.write_file(path, data, self.switches.disk_mb)

    async def follow(self, request, machine, process, send, *jobs):
        """Pass a process's output to `send` until it ends, and give its return code. See also `Stream.serve`."""

        async def forward(stream):
            while (piece := await process.output.get()) and not process.silenced:
                channel, data = piece
                if (await self.gateway.fault_in_stream("output")).status != "ok":
                    await send(channel, data[: len(data) // 2])
                    return stream.cut()
                await send(channel, data)
            code = None if piece else await asyncio.shield(process.ended)
            if process.silenced:
                await asyncio.Event().wait()
            return code

        try:
            return await self.serve_stream(request, machine, process, forward, *jobs)
        finally:
            if not (process.silenced and self.keeps_dead_subscribers and machine.state == "running"):
                process.discard_output()

    async def serve_stream(self, request, machine, process, *jobs):
        stream, streams = Stream(request, process), self._streams
        streams[stream] = machine
        if machine.state != "running":
            self._interrupt_streams(machine, "deleted")
        try:
            return await stream.serve(*jobs)
        finally:
            del streams[stream]

    def _interrupt_streams(self, machine, reason):
        audible = [stream for stream in self._streams_of(machine.id) if not stream.process.silenced]
        for stream in audible:
            stream.process.silenced = True
            self.interrupt(stream, reason)
