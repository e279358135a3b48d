"""E2B: its REST control plane, and the Connect RPCs and file route of envd, the agent in each sandbox."""

import asyncio
import base64
import json
import os
import random
import re
import signal
import struct
import time
from urllib.parse import parse_qsl, unquote

from aiohttp import web

from . import firewall
from .environment import direct_to_loopback
from .faults import Refusal, require, require_fields, require_strings
from .gateway import ENTRY
from .provider import Provider, timestamp

ENVD_VERSION = "0.6.13"
HOBBY_LIFETIME = 3600
MAX_PAGE = 100
TEAM = "team"
RESOLVER = "8.8.8.8"
TEMPLATES = {"base", "custom", "no-python"}
SIZE = {"cpuCount": 2, "memoryMB": 512}
RESIZABLE = {"custom"}
FRAME_HEADER = struct.Struct(">BI")
LAST_FRAME = 2
STREAM_ERRORS = {429: "resource_exhausted", 502: "unavailable", 503: "unavailable"}
PROFILE = "unset BASH_ENV; printf 'Welcome!\\nno newline follows'; echo 'profile: not a terminal' >&2"


class E2B(Provider):
    key_prefix = "e2b_"
    default_template = "base"
    templates_without_python = frozenset({"no-python"})
    quota_refusal = ("You have reached the maximum number of concurrent E2B sandboxes",)
    keeps_dead_subscribers = True

    async def open(self):
        self._profile = self.scratch / "profile"
        self._profile.write_text(PROFILE)
        control, data = self.gateway.control, self.gateway.data
        api_port = await self.link.expose(
            [
                web.post("/v2/sandboxes", control("create", self._create)),
                web.get("/v2/sandboxes", control("list", self._list)),
                web.post("/sandboxes/{id}/timeout", control("renew", self._renew)),
                web.delete("/sandboxes/{id}", control("delete", self._delete)),
                web.post("/sandboxes/{id}/snapshots", control("snapshot", self._snapshot)),
                web.get("/snapshots", control("list_snapshots", self._list_snapshots)),
                web.delete("/templates/{name}", control("delete_snapshot", self._delete_template)),
            ]
        )
        envd_port = await self.link.expose(
            [
                web.get("/health", data("health", self._health)),
                web.post("/files", data("upload", self._upload)),
                web.post("/process.Process/Start", data("run", self._run)),
                web.post("/process.Process/SendInput", data("send", self._send)),
                web.post("/process.Process/StreamInput", data("send", self._stream_input, streamed_body=True)),
                web.post("/process.Process/List", data("processes", self._list_processes)),
                web.post("/process.Process/SendSignal", data("signal", self._signal)),
            ]
        )
        return {
            "E2B_API_KEY": self.api_key,
            "E2B_API_URL": f"http://localhost:{api_port}",
            "E2B_SANDBOX_URL": f"http://127.0.0.1:{envd_port}",
            "E2B_DEBUG": "false",
            **direct_to_loopback(),
        }

    def error_body(self, refusal):
        return {"code": refusal.code or refusal.status, "message": refusal.message}

    def end_lease(self, machine):
        if machine.request.get("autoPause"):
            self.pause(machine)
        else:
            self.delete(machine)

    def interrupt(self, stream, reason):
        stream.cut()

    def firewall_verdict(self, machine, host, port):
        rules = machine.request.get("network", {})
        allowed, denied = rules.get("allowOut", []), rules.get("denyOut", [])
        if not all(map(firewall.as_range, allowed)):
            allowed = [*allowed, RESOLVER]
        if not machine.request.get("allow_internet_access", True):
            denied = [firewall.EVERYWHERE]
        return firewall.verdict(allowed, denied, host, [RESOLVER], is_filtered=True)

    # The control plane.

    @property
    def _lifetime(self):
        return self.switches.lifetime_cap or HOBBY_LIFETIME

    async def _create(self, request, body):
        self._check_create(body)
        key = self.switches.idempotent and request.headers.get("Idempotency-Key")
        machine = next((each for each in self.existing() if key and each.settings.get("key") == key), None)
        if not machine:
            own = body.get("metadata", {}), body.get("envVars", {})
            if snapshot := self.snapshots.get(alias(body["templateID"])):  # Its tags, rules and timeout are not kept.
                machine = await self.create_copy(request, snapshot, *own)
            else:
                machine = self.create(request, body["templateID"], *own)
            machine.settings["key"] = key
            machine.set_timer(machine.created + body.get("timeout", 300), self.end_lease)
        return web.json_response({**identify(machine), "envdAccessToken": machine.token}, status=201)

    def _check_create(self, body):
        require_fields(
            body,
            templateID=str,
            **dict.fromkeys(["timeout", "cpuCount", "memoryMB", "pausedRetentionSeconds"], int),
            **dict.fromkeys(["allow_internet_access", "autoPause", "autoPauseMemory"], bool),
            **dict.fromkeys(["metadata", "envVars", "network", "autoResume"], dict),
        )
        require_fields(body.get("network", {}), allowPublicTraffic=bool, allowOut=list, denyOut=list)
        for name in ("metadata", "envVars"):
            require_strings(name, body.get(name, {}))
        template = body["templateID"]
        require(template in TEMPLATES or alias(template) in self.snapshots, f"template '{template}' not found", 404)
        require(0 < body.get("timeout", 1) <= self._lifetime, f"Timeout must be from 1 to {self._lifetime} seconds")
        resized = any(body.get(name, usual) != usual for name, usual in SIZE.items())
        require(template in RESIZABLE or not resized, f"template '{template}' was not built to be resized")

    async def _renew(self, request, body):
        require_fields(body, timeout=int)
        machine = self.lookup(request.match_info["id"])
        require(machine and machine.state == "running", "sandbox not found", 404)
        machine.set_timer(min(time.time() + body["timeout"], machine.created + self._lifetime), self.end_lease)
        return web.Response(status=204)

    async def _delete(self, request, body):
        machine = self.lookup(request.match_info["id"])
        require(machine, "sandbox not found", 404)
        await self.delete(machine)
        return web.Response(status=204)

    async def _list(self, request, body):
        limit = int(request.query.get("limit", MAX_PAGE))
        require(1 <= limit <= MAX_PAGE, f"limit must be from 1 to {MAX_PAGE}")
        wanted = {unquote(key): unquote(value) for key, value in parse_qsl(request.query.get("metadata", ""))}
        states = request.query.get("state", "running,paused")
        # The token is a point in time, so pages do not shift when sandboxes come and go.
        before = float(request.query.get("nextToken", "inf"))
        matches = [each for each in self.existing(wanted) if each.state in states and each.created < before]
        page = matches[: min(limit, self.switches.page_size or limit)]
        headers = {"X-Next-Token": repr(page[-1].created)} if len(page) < len(matches) else {}
        return web.json_response([describe(machine) for machine in page], headers=headers)

    async def _snapshot(self, request, body):
        """One that has the same name is replaced. Connections to the sandbox do not last through it."""
        require_fields(body, name=str)
        name = body.get("name") or os.urandom(10).hex()
        require(re.fullmatch("[a-z0-9_-]+", name), "Invalid name")
        machine = self.lookup(request.match_info["id"])
        require(machine, "sandbox not found", 404)
        self.drop_streams(machine.id)
        return web.json_response(describe_snapshot(await self.take_snapshot(machine, name, name)), status=201)

    async def _list_snapshots(self, request, body):
        before = float(request.query.get("nextToken", "inf"))
        matches = [each for each in reversed(self.snapshots.values()) if each.created < before]
        page = matches[: self.switches.page_size or MAX_PAGE]
        headers = {"X-Next-Token": repr(page[-1].created)} if len(page) < len(matches) else {}
        return web.json_response(list(map(describe_snapshot, page)), headers=headers)

    async def _delete_template(self, request, body):
        name = alias(request.match_info["name"])
        require(name in self.snapshots, f"template '{name}' not found", 404)
        is_in_use = any(machine.template == name for machine in self.existing())
        require(not is_in_use, f"cannot delete template '{name}' because there are running sandboxes using it")
        self.delete_snapshot(name)
        return web.Response(status=204)

    # envd.

    def addressee(self, request):
        return request.headers.get("E2b-Sandbox-Id")

    def admit(self, request, machine):
        require(machine and machine.state == "running", "The sandbox was not found", 502)
        token = request.headers.get("X-Access-Token")
        require(token == machine.token or request.path == "/health", "invalid access token", 401)
        return machine

    async def _health(self, request, machine):
        return web.Response(status=204)

    async def _upload(self, request, machine):
        path, data = request.query["path"], await request.read()
        if request.content_type == "multipart/form-data":
            data = only_part(data)
        self.write_file(machine, path, data)
        return web.json_response([{"name": os.path.basename(path), "type": "file", "path": path}])

    async def _read_unary(self, request):
        """envd logs the whole of each unary request."""
        self.write_log(await request.read())
        return await request.json()

    def _find_process(self, machine, selector):
        process = machine.processes.get(selector["pid"])
        require(process and (process.silenced or not process.ended.done()), "process not found", 404, "not_found")
        return process

    async def _write(self, process, data):
        require(process.stdin, "stdin is not enabled", 500, "internal")
        try:
            await self.write_stdin(process, data)
        except ConnectionError:
            raise Refusal(500, "error writing to stdin: broken pipe", "internal") from None

    async def _send(self, request, machine):
        message = await self._read_unary(request)
        data = stdin_of(message)
        self.write_log(data)
        if random.random() < 0.5:
            await asyncio.sleep(0.001)  # Lets a concurrent call overtake this one, as it may on a real network.
        await self._write(self._find_process(machine, message["process"]), data)
        return web.json_response({})

    async def _stream_input(self, request, machine):
        async def feed(stream):
            while message := await read_frame(request.content):
                if "data" not in message:
                    continue
                fault = await self.gateway.fault_in_stream("send")
                if fault.status == "ok" or fault.after_effect:
                    try:
                        await self._write(stream.process, stdin_of(message["data"]))
                    except Refusal as refusal:
                        return error_frame(refusal.code, refusal.message)
                if fault.status != "ok":
                    request[ENTRY]["status"] = fault.status
                    code = STREAM_ERRORS.get(fault.status, "internal")
                    return error_frame(code, f"status {fault.status}") if fault.status else stream.cut()
            return frame({}) + frame({}, LAST_FRAME)

        async def serve():
            try:
                start = await read_frame(request.content)
                require(start, "the stream has no start event", 400, "invalid_argument")
                process = self._find_process(machine, start["start"]["process"])
                body = await self.serve_stream(request, machine, process, feed)
            except Refusal as refusal:
                body = error_frame(refusal.code, refusal.message)
            return web.Response(body=body, content_type=request.content_type)

        return serve

    async def _list_processes(self, request, machine):
        running = [process for process in machine.processes.values() if not process.ended.done()]
        listed = [
            {"pid": each.pid, "config": {"cmd": each.arguments[0], "args": each.arguments[1:]}} for each in running
        ]
        return web.json_response({"processes": listed})

    async def _signal(self, request, machine):
        message = await self._read_unary(request)
        number = signal.Signals[message["signal"].removeprefix("SIGNAL_")]
        self._find_process(machine, message["process"]).signal(number, os.kill)
        return web.json_response({})

    async def _run(self, request, machine):
        message = json.loads((await request.read())[FRAME_HEADER.size :])
        config = message["process"]
        arguments, env = [config["cmd"], *config.get("args", [])], config.get("envs", {})
        self.write_log(*env.values())  # It logs the whole of a request to start a process.
        if arguments[:2] == ["/bin/bash", "-l"]:
            # A chatty profile takes the place of this computer's own.
            arguments.insert(1, "--noprofile")
            env["BASH_ENV"] = str(self._profile)
        try:
            process = await self.start(machine, arguments, env, message.get("stdin", True))
        except OSError as error:
            body = error_frame("invalid_argument", f"error starting process: {error}")
            return web.Response(body=body, content_type=request.content_type)
        seconds = int(request.headers.get("Connect-Timeout-Ms", 0)) / 1000
        process.limit_time(seconds * self.switches.command_timeout_scale, send=os.kill)
        return lambda: self._stream(request, machine, process)

    async def _stream(self, request, machine, process):
        """If the connection is lost the process lives on, with its stdin open and its output thrown away."""
        response = web.StreamResponse(headers={"Content-Type": request.content_type})

        async def send(channel, data):
            await response.write(event_frame(data={channel: base64.b64encode(data).decode()}))

        await response.prepare(request)
        await response.write(event_frame(start={"pid": process.pid}))
        code = await self.follow(request, machine, process, send)
        if code is not None and process.timed_out:
            await response.write(error_frame("deadline_exceeded", "context deadline exceeded"))
        elif code is not None:
            await response.write(event_frame(end=ending(code)) + frame({}, LAST_FRAME))
        return response


def alias(name):
    return name.removeprefix(f"{TEAM}/").removesuffix(":default")


def describe_snapshot(snapshot):
    return {"snapshotID": f"{TEAM}/{snapshot.name}:default", "names": [f"{TEAM}/{snapshot.name}"]}


def identify(machine):
    return {"sandboxID": machine.id, "templateID": machine.template, "clientID": "standin", "envdVersion": ENVD_VERSION}


def describe(machine):
    return {
        **identify(machine),
        **{name: machine.request.get(name, usual) for name, usual in SIZE.items()},
        "diskSizeMB": 1024,
        "metadata": machine.metadata,
        "state": machine.state,
        "startedAt": timestamp(machine.created),
        "endAt": timestamp(machine.deadline or time.time() + HOBBY_LIFETIME),
        "pausedRetentionSeconds": None,
        "expiresAt": None,
    }


def only_part(multipart):
    boundary, _, rest = multipart.partition(b"\r\n")
    return rest.partition(b"\r\n\r\n")[2].rpartition(b"\r\n" + boundary)[0]


def stdin_of(message):
    return base64.b64decode(message["input"].get("stdin", ""))


async def read_frame(body):
    """The next message of a streamed request, or None at its end."""
    try:
        _, length = FRAME_HEADER.unpack(await body.readexactly(FRAME_HEADER.size))
        return json.loads(await body.readexactly(length))
    except asyncio.IncompleteReadError:
        return None


def frame(message, flags=0):
    payload = json.dumps(message, separators=(",", ":")).encode()
    return FRAME_HEADER.pack(flags, len(payload)) + payload


def event_frame(**event):
    return frame({"event": event})


def error_frame(code, message):
    return frame({"error": {"code": code, "message": message}}, LAST_FRAME)


def ending(code):
    if code == 0:
        return {"exited": True, "status": "exit status 0"}
    if code > 0:
        return {"exitCode": code, "exited": True, "status": f"exit status {code}", "error": f"exit status {code}"}
    status = "signal: " + signal.strsignal(-code).partition(":")[0].lower()
    return {"exitCode": -1, "status": status, "error": status}
