"""Superserve's exec protocol."""

import asyncio
import contextlib
import json
import signal

from aiohttp import WSMsgType, web

MAX_LIFETIME = 12 * 3600
MAX_FRAME = 4 * 2**20
CHANNELS = {"stdin": b"\0", "stdout": b"\1", "stderr": b"\2"}
SIGNALS = {"SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT"}


class Session:
    """One process, which lives and dies with one WebSocket."""

    def __init__(self, provider, request, machine):
        self.provider, self.request, self.machine = provider, request, machine
        self.socket = web.WebSocketResponse(
            protocols=["superserve.exec.v1"], autoping=False, compress=False, max_msg_size=MAX_FRAME + 1
        )
        self.pong = asyncio.Event()

    async def serve(self):
        await self.socket.prepare(self.request)
        first = await self.socket.receive()
        if first.type is WSMsgType.TEXT and (last := await self._run(first.json())):
            await self.socket.send_json({**last, "finished": True})
        await self.socket.close(drain=False)
        return self.socket

    async def _run(self, start):
        """Give the last frame, if there is anyone to send it to. Only a real exit has an exit code."""
        try:
            self.process = await self.provider.start(
                self.machine, ["/bin/sh", "-c", start["command"]], start.get("env", {})
            )
        except OSError as error:
            return {"error": f"could not start the command: {error}", "code": "exec_failed"}
        self.process.limit_time(start.get("timeout_s", 0) * self.provider.switches.command_timeout_scale)
        jobs = (self._take_input, self._ping, self._wait_for_cap)
        outcome = await self.provider.follow(self.request, self.machine, self.process, self._send, *jobs)
        if isinstance(outcome, int):
            return {"exit_code": 124 if self.process.timed_out else outcome if outcome >= 0 else 128 - outcome}
        self.process.signal(signal.SIGKILL)
        return outcome and {"error": outcome, "code": "exec_failed"}

    async def _send(self, channel, data):
        await self.socket.send_bytes(CHANNELS[channel] + data)

    async def _take_input(self, stream):
        """One frame at a time, so a full stdin pipe holds up signals, pings and pongs too."""
        async for message in self.socket:
            if message.type is WSMsgType.PING:
                await self.socket.pong(message.data)
            elif message.type is WSMsgType.PONG:
                self.pong.set()
            elif message.type is WSMsgType.BINARY and message.data.startswith(CHANNELS["stdin"]):
                fault = await self.provider.gateway.fault_in_stream("send")
                if fault.status == "ok" or fault.after_effect:
                    with contextlib.suppress(ConnectionError):  # The client is never told of a failed write.
                        await self.provider.write_stdin(self.process, message.data[1:])
                if fault.status != "ok":
                    return stream.cut()
            elif message.type is WSMsgType.TEXT and not self.process.silenced:
                self._obey(json.loads(message.data))

    def _obey(self, order):
        if order["type"] == "stdin_close":
            self.process.stdin.close()
        elif order["type"] == "signal" and order["name"] in SIGNALS:
            self.process.signal(signal.Signals[order["name"]])

    async def _ping(self, stream):
        interval = self.provider.switches.ping_interval
        with contextlib.suppress(TimeoutError):
            while True:
                await asyncio.sleep(interval)
                self.pong.clear()
                async with asyncio.timeout(interval / 3):
                    await self.socket.ping()
                    await self.pong.wait()

    async def _wait_for_cap(self, stream):
        await asyncio.sleep(self.provider.switches.lifetime_cap or MAX_LIFETIME)
