"""The example backend from the manual of release 0.1.0, unchanged. Programs that copied it must keep working."""

import asyncio
import contextlib
import os
import shutil
import subprocess
import tempfile

from sandbox_rlm.backends import Backend, BackendError, Sandbox


class WrapperBackend(Backend):
    name = "wrapper"

    def __init__(self, wrapper):
        if isinstance(wrapper, str) or not wrapper:
            raise ValueError("wrapper must be a list: a command that confines the command that follows it.")
        self.wrapper = list(wrapper)

    async def create(self, spec):
        if spec.template or spec.network:
            raise BackendError("The wrapper picks the image and has no network. Leave out template and network.")
        return WrappedSandbox(self, spec.env)

    def list(self, tags):
        return []  # a guest exits when its stdin closes, so none outlives the host

    def delete(self, sandbox_id):
        if os.path.exists(directory := os.path.join(tempfile.gettempdir(), sandbox_id)):
            subprocess.run(["chmod", "-R", "u+rwx", directory])  # the guest may have locked a folder
            shutil.rmtree(directory)


class WrappedSandbox(Sandbox):
    def __init__(self, backend, env):
        self.backend, self.env, self.process = backend, env, None
        self.directory = tempfile.mkdtemp(prefix="wrapped-")
        self.id = os.path.basename(self.directory)

    async def shell(self, script, *arguments):
        command = [*self.backend.wrapper, "sh", "-c", script, "sh", *arguments]
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        env = {"PATH": os.environ["PATH"]}  # the rest may hold keys
        # A session of its own keeps the terminal, and Ctrl-C, away from it.
        return await asyncio.create_subprocess_exec(
            *command, cwd=self.directory, env=env, start_new_session=True, **pipes
        )

    async def run(self, arguments, on_stdout, on_stderr):
        async def forward(stream, receiver):
            while data := await stream.read(2**16):
                receiver(data)

        script = 'mkdir home tmp && export HOME="$PWD/home" TMPDIR="$PWD/tmp" && cd home && exec env "$@"'
        self.process = await self.shell(script, *map("=".join, self.env.items()), "python3", *arguments)
        self.output = asyncio.gather(forward(self.process.stdout, on_stdout), forward(self.process.stderr, on_stderr))

    async def send(self, data):
        with contextlib.suppress(ConnectionError):  # wait() says why
            self.process.stdin.write(data)
            await self.process.stdin.drain()

    async def wait(self):
        await asyncio.shield(self.output)
        return f"exit status {await self.process.wait()}"

    async def upload(self, path, data):
        # The guest has a say in this path, so only a confined process may open it.
        writer = await self.shell('mkdir -p "${1%/*}" && cat > "$1"', path)
        _, complaint = await writer.communicate(data)
        if writer.returncode:
            raise BackendError(f"Could not write {path}: {complaint.decode(errors='replace')}")

    async def renew(self, seconds):
        pass  # nothing expires

    async def close(self):
        if self.process:
            self.process.stdin.close()
            try:
                await asyncio.wait_for(self.wait(), 2)
            except TimeoutError:
                self.process.kill()
        await asyncio.to_thread(self.backend.delete, self.id)
