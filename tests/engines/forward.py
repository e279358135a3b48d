"""forward LISTEN TARGET: pass connections on. Each is HOST:PORT or a socket's path."""

import asyncio
import contextlib
import sys
import threading


class Forwarder:
    """Runs on a thread of its own, and can cut the connections that it carries."""

    def __init__(self, listen, target):
        self.cuts = 0
        self._target = target
        self._writers = set()
        self._loop = asyncio.new_event_loop()
        if "/" in listen:
            starting = asyncio.start_unix_server(self._link, listen)
        else:
            starting = asyncio.start_server(self._link, *listen.rsplit(":", 1))
        self.thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self.thread.start()
        self._server = self._run(starting)
        self.address = self._server.sockets[0].getsockname()

    def cut(self, choose=lambda: True):
        async def cut():
            for writer in [writer for writer in self._writers if choose()]:
                writer.transport.abort()
                self.cuts += 1

        self._run(cut())

    def close(self):
        self._loop.call_soon_threadsafe(self._server.close)
        self.cut()

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _link(self, reader, writer):
        self._writers.add(writer)
        with contextlib.suppress(OSError), contextlib.closing(writer):
            if "/" in self._target:
                far_reader, far_writer = await asyncio.open_unix_connection(self._target)
            else:
                far_reader, far_writer = await asyncio.open_connection(*self._target.rsplit(":", 1))
            await asyncio.gather(_pump(reader, far_writer), _pump(far_reader, writer))
        self._writers.discard(writer)


async def _pump(reader, writer):
    with contextlib.suppress(OSError), contextlib.closing(writer):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()


if __name__ == "__main__":
    Forwarder(*sys.argv[1:]).thread.join()
