"""For tests that use an SDK or a backend directly."""

import asyncio
import functools
import logging
import time


def in_loop(test):
    @functools.wraps(test)
    def run(*arguments, **keywords):
        asyncio.run(asyncio.wait_for(test(*arguments, **keywords), 60))

    return run


async def eventually(condition):
    deadline = time.monotonic() + 15
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.01)


def warnings_in(caplog):
    """From any logger, and errors too."""
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
