"""The network between an SDK and a server: a relay that delays and counts bytes."""

import asyncio
import contextlib
import time

from aiohttp import web

LOOPBACK = "127.0.0.1"
PIECE = 64 * 1024
PIECES_IN_FLIGHT = 128  # Enough not to limit speed, yet a reader that stops is felt at the other end.


class Link:
    def __init__(self, provider):
        self.provider = provider

    async def expose(self, routes, tls=None, tunnel_to=None):
        """Serve `routes` behind the relay and return its port. With `tunnel_to`, a pattern, it is a CONNECT proxy."""
        app = web.Application(client_max_size=2**30)
        app.add_routes(routes)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, LOOPBACK, 0, ssl_context=tls, backlog=1024).start()

        async def relay(from_client, to_client):
            with contextlib.closing(to_client), contextlib.suppress(OSError, asyncio.IncompleteReadError):
                if tunnel_to and not await self._open_tunnel(from_client, to_client, tunnel_to):
                    return
                from_server, to_server = await asyncio.open_connection(*runner.addresses[0])
                await asyncio.gather(
                    self._carry(from_client, to_server, "bytes_in"), self._carry(from_server, to_client, "bytes_out")
                )

        # asyncio sets TCP_NODELAY on every connection.
        server = await asyncio.start_server(relay, LOOPBACK, 0, backlog=1024)
        return server.sockets[0].getsockname()[1]

    async def _open_tunnel(self, reader, writer, hosts):
        method, target, _ = (await reader.readuntil(b"\r\n\r\n")).decode().split(" ", 2)
        allowed = method == "CONNECT" and hosts.fullmatch(target)
        await asyncio.sleep(self.provider.switches.rtt)  # What the TCP handshake would have cost.
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n" if allowed else b"HTTP/1.1 403 Forbidden\r\n\r\n")
        return allowed

    async def _carry(self, reader, writer, counter):
        """Move bytes one way. Each piece is due half a round trip after it was read, so delays overlap."""
        in_flight = asyncio.Queue(PIECES_IN_FLIGHT)
        delivery = asyncio.create_task(deliver(in_flight, writer))
        data = True
        while data:
            try:
                data = await reader.read(PIECE)
            except OSError:
                data = b""
            self.provider.counters[counter] += len(data)
            await in_flight.put((time.monotonic() + self.provider.switches.rtt / 2, data))
        await delivery


async def deliver(in_flight, writer):
    while True:
        due, data = await in_flight.get()
        if (wait := due - time.monotonic()) > 0:
            await asyncio.sleep(wait)
        if not data:
            return writer.close()
        if not writer.is_closing():
            with contextlib.suppress(OSError):
                writer.write(data)
                await writer.drain()
