"""The stand-in's process. It takes orders as JSON lines on stdin, and lives only as long as whoever started it."""

import asyncio
import contextlib
import inspect
import json
import os
import resource
import signal
import sys
import tempfile
from pathlib import Path

from .e2b_cloud import E2B
from .superserve_cloud import Superserve

PROVIDERS = {"e2b": E2B, "superserve": Superserve}


def reply(result=None, error=None):
    print(json.dumps([error, result]), flush=True)


async def obey(provider):
    orders = asyncio.StreamReader(limit=2**26)
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(orders), sys.stdin)
    async for line in orders:
        method, arguments = json.loads(line)
        try:
            result = getattr(provider, method)(*arguments)
            reply(await result if inspect.isawaitable(result) else result)
        except Exception as error:
            reply(error=repr(error))


async def outlive(parent):
    # The end of stdin is not enough, since a fork of the parent may hold it open.
    while os.getppid() == parent:
        await asyncio.sleep(0.2)


async def serve(name, directory):
    parent = os.getppid()
    stop = asyncio.Event()
    # Handling SIGINT also keeps guests from inheriting it as ignored, as they would from a background job.
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    provider = PROVIDERS[name](directory)
    try:
        reply([provider.api_key, await provider.open()])
        jobs = [asyncio.create_task(job) for job in (obey(provider), outlive(parent), stop.wait())]
        await asyncio.wait(jobs, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await provider.reset()


def allow_many_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))


if __name__ == "__main__":
    allow_many_files()
    with tempfile.TemporaryDirectory(prefix="standin-") as scratch:
        asyncio.new_event_loop().run_until_complete(serve(sys.argv[1], Path(scratch).resolve()))
    os._exit(0)  # Clients may still be connected, and there is nothing to gain from an orderly goodbye.
