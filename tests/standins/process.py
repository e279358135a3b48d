"""A guest process, and the connection that follows it."""

import asyncio
import contextlib
import os
import signal


class Process:
    def __init__(self, child, arguments, chunk):
        """`chunk()` gives the largest piece of output, which a test may change at any time."""
        self.pid = child.pid
        self.arguments = arguments
        self.stdin = child.stdin
        self.output = asyncio.Queue(64)
        """Pairs of "stdout" or "stderr" and bytes, then None. When it is full, the guest's writes block."""
        self.silenced = False
        """Its input is lost, and nobody takes its output."""
        self.timed_out = False
        self.ended = asyncio.create_task(self._run(child, chunk))
        """Gives the return code, but only once every holder of the output pipes has closed them."""
        self._discarding = False
        if self.stdin:
            self.stdin.transport.set_write_buffer_limits(0)

    async def write(self, data):
        """Block for as long as the pipe is full."""
        if not self.silenced:
            self.stdin.write(data)
            await self.stdin.drain()

    def signal(self, number, send=os.killpg):
        if not self.ended.done():
            with contextlib.suppress(ProcessLookupError, PermissionError):  # macOS denies signals to a dead group.
                send(self.pid, number)

    def limit_time(self, seconds, send=os.killpg):
        def time_out():
            self.timed_out = True
            self.signal(signal.SIGKILL, send)

        if seconds:
            timer = asyncio.get_running_loop().call_later(seconds, time_out)
            self.ended.add_done_callback(lambda _: timer.cancel())

    def discard_output(self):
        self._discarding = True
        while not self.output.empty():
            self.output.get_nowait()

    async def _run(self, child, chunk):
        async def read(channel):
            while data := await getattr(child, channel).read(chunk()):
                if not self._discarding:
                    await self.output.put((channel, data))

        await asyncio.gather(read("stdout"), read("stderr"))
        await self.output.put(None)
        code = await child.wait()
        if self.stdin:
            self.stdin.close()
        return code


class Stream:
    """A connection that carries a process's input, its output, or both."""

    def __init__(self, request, process):
        self.process = process
        self._transport = request.transport
        self._outcome = asyncio.get_running_loop().create_future()

    def cut(self):
        if self._transport:
            self._transport.abort()
        self.end()

    def end(self, outcome=None):
        if not self._outcome.done():
            self._outcome.set_result(outcome)

    async def serve(self, *jobs):
        """Give what the first of `jobs` returns, or what `end` was called with, or None if the connection is lost."""

        async def run(job):
            try:
                self.end(await job(self))
            except (ConnectionError, asyncio.IncompleteReadError):
                self.end()

        tasks = [asyncio.create_task(run(job)) for job in (Stream._watch, *jobs)]
        try:
            return await self._outcome
        finally:
            for task in tasks:
                task.cancel()

    async def _watch(self):
        # aiohttp does not tell a handler that its client has gone.
        while self._transport and not self._transport.is_closing():
            await asyncio.sleep(0.1)
