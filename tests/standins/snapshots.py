"""A snapshot: a copy of a sandbox's directory, with the settings that a provider keeps beside it.

A real one also holds the running processes, which cannot be copied here. Their command lines are left in each copy
instead, in ~/.inherited-processes, where a test can see them.
"""

import asyncio
import contextlib
import secrets
import shutil
import time

import psutil


class Snapshot:
    def __init__(self, snapshot_id, name, machine):
        self.id, self.name, self.created = snapshot_id, name, time.time()
        self.source_id, self.former_root = machine.id, str(machine.root)
        self.env, self.settings = machine.own_env, dict(machine.settings)
        self._folder = machine.root.with_name(f"snapshot-{secrets.token_hex(8)}")
        self.taken = asyncio.create_task(self._take(machine))
        self._spare = asyncio.create_task(self._make_copy())

    async def copy_to(self, root):
        """A provider copies nothing until it is written to. To be as quick, one copy is always made ahead."""
        spare, self._spare = self._spare, asyncio.create_task(self._make_copy())
        copy = await spare
        shutil.rmtree(root)
        copy.rename(root)

    async def delete(self):
        await asyncio.wait([self._spare])
        await asyncio.to_thread(shutil.rmtree, self._folder, ignore_errors=True)

    async def _take(self, machine):
        commands = []
        for pid in machine.pids():
            with contextlib.suppress(psutil.Error):
                commands.append(repr(psutil.Process(pid).cmdline()))
        self._folder.mkdir()
        await _copy(machine.root, self._folder / "disk")
        (self._folder / "disk/home/.inherited-processes").write_text("\n".join(commands))

    async def _make_copy(self):
        await self.taken
        return await _copy(self._folder / "disk", self._folder / secrets.token_hex(8))


async def _copy(source, target):
    await (await asyncio.create_subprocess_exec("cp", "-a", source, target)).wait()
    return target
