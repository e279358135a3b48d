"""Superserve: its REST control plane, and the file route and WebSocket sessions of its data plane.

No setting moves the SDK's data plane off the vendor's host names. So a proxy answers to those names itself, with a
certificate from a throw-away authority, and forwards nothing.
"""

import asyncio
import re
import ssl
import time
import uuid

import trustme
from aiohttp import web

from . import firewall
from .environment import direct_to_loopback, through_proxy, trusting
from .faults import require, require_fields, require_strings
from .provider import Provider, timestamp
from .superserve_session import Session

HOST = "sandbox.superserve.ai"
TUNNELS = re.compile(rf"(boxd-\w+\.)?{re.escape(HOST)}:443")
TEMPLATES = {"superserve/base", "superserve/python-3.11", "superserve/code-interpreter", "no-python"}
MISSING_SNAPSHOT = "missing"  # Any other name is a snapshot that was made earlier, with these settings.
SNAPSHOT_SETTINGS = {"network": {"deny_out": [firewall.EVERYWHERE]}, "timeout_seconds": 1}
SNAPSHOT_ENV = {"FROM_SNAPSHOT": "1"}
RESOLVERS = ["1.1.1.1", "8.8.8.8"]
DAY = 24 * 3600
MAX_PAGE = 200
SILENCE_AFTER_PAUSE = 0.3
PAUSING_SECONDS = 0.2
ERROR_CODES = {400: "bad_request", 401: "unauthorized", 404: "not_found", 409: "conflict", 429: "rate_limited"}
SETTINGS = {
    "timeout_seconds": int,
    "auto_delete_seconds": int,
    "metadata": dict,
    "network": dict,
    "preview_access": str,
}


class Superserve(Provider):
    key_prefix = "ss_live_"
    default_template = "superserve/base"
    templates_without_python = frozenset({"superserve/base", "no-python"})
    quota_refusal = ("team has reached its sandbox limit", "too_many_sandboxes")
    keeps_dead_subscribers = False

    async def open(self):
        authority = trustme.CA()
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.num_tickets = 0  # They cost time, and the SDK never uses them.
        authority.issue_cert(HOST, f"*.{HOST}").configure_cert(tls)
        control, data = self.gateway.control, self.gateway.data
        api_port = await self.link.expose(
            [
                web.post("/sandboxes", control("create", self._create)),
                web.get("/sandboxes", control("list", self._list)),
                web.get("/sandboxes/{id}", control("info", self._info)),
                web.patch("/sandboxes/{id}", control(name_update, self._update)),
                web.delete("/sandboxes/{id}", control("delete", self._delete)),
                web.post("/sandboxes/{id}/activate", control("activate", self._activate)),
                web.post("/sandboxes/{id}/pause", control("pause", self._pause)),
                web.post("/sandboxes/{id}/snapshot", control("snapshot", self._snapshot)),
                web.get("/sandboxes/{id}/snapshots", control("list_snapshots", self._list_snapshots)),
                web.delete("/snapshots/{snapshot}", control("delete_snapshot", self._delete_snapshot)),
            ]
        )
        proxy_port = await self.link.expose(
            [web.post("/files", data("upload", self._upload)), web.get("/exec/connect", data("run", self._run))],
            tls=tls,
            tunnel_to=TUNNELS,
        )
        return {
            "SUPERSERVE_API_KEY": self.api_key,
            "SUPERSERVE_BASE_URL": f"http://localhost:{api_port}",
            **direct_to_loopback(),
            **through_proxy(proxy_port),
            **trusting(authority, self.scratch),
        }

    def set(self, switches):
        super().set(switches)
        if self.switches.allowance_is_spent:
            for machine in self.running():
                self.end_lease(machine)

    def require_room(self):
        is_spent = self.switches.allowance_is_spent
        require(not is_spent, "no compute is left for today", 402, "free_allowance_exhausted")
        super().require_room()

    def error_body(self, refusal):
        code = refusal.code or ERROR_CODES.get(refusal.status, "internal_error")
        return {"error": {"code": code, "message": refusal.message}}

    def end_lease(self, machine):
        self.pause(machine)
        keep = machine.settings.get("auto_delete_seconds")
        if keep == 0:
            self.delete(machine)
        elif keep:
            machine.set_timer(time.time() + keep, self.delete)

    def interrupt(self, stream, reason):
        delay = SILENCE_AFTER_PAUSE if reason == "paused" else 0
        asyncio.get_running_loop().call_later(delay, stream.end, "the connection to the sandbox was lost")

    def firewall_verdict(self, machine, host, port):
        rules = machine.settings.get("network", {})
        allowed, denied = rules.get("allow_out") or [], rules.get("deny_out") or []
        return firewall.verdict(allowed, denied, host, RESOLVERS, is_filtered=port in (80, 443))

    # The control plane.

    def _find(self, request):
        machine = self.lookup(request.match_info["id"])
        require(machine, "Sandbox not found", 404)
        return machine

    def _schedule_pause(self, machine):
        """The clock runs from the last start or resume. Changing the timeout does not restart it."""
        timeout = machine.settings.get("timeout_seconds")
        machine.set_timer(timeout and machine.running_since + timeout, self.end_lease)

    async def _create(self, request, body):
        require_fields(body, name=str, from_template=str, from_snapshot=str, env_vars=dict, **SETTINGS)
        require(1 <= len(body.get("name", "").encode()) <= 64, "name must be from 1 to 64 bytes")
        check_settings(body)
        check_map("env_vars", body.get("env_vars", {}), max_value=8 * 1024, max_total=64 * 1024)
        template, snapshot = body.get("from_template", self.default_template), body.get("from_snapshot")
        require(not (snapshot and "from_template" in body), "from_template and from_snapshot exclude each other")
        require(template in TEMPLATES, "Template not found", 404)
        metadata, own_env = body.get("metadata", {}), body.get("env_vars", {})
        if taken := self.snapshots.get(snapshot):
            settings = {name: value for name, value in taken.settings.items() if name in SNAPSHOT_SETTINGS}
            machine = await self.create_copy(request, taken, metadata, own_env)
        else:
            was_deleted = re.fullmatch("[0-9a-f-]{36}", snapshot or "")
            require(snapshot != MISSING_SNAPSHOT and not was_deleted, "Snapshot not found", 404)
            settings, env = (SNAPSHOT_SETTINGS, SNAPSHOT_ENV) if snapshot else ({}, {})
            machine = self.create(request, snapshot or template, metadata, env | own_env)
        machine.settings.update(settings | body, active_from=time.time() + self.switches.starting_seconds)
        self._schedule_pause(machine)
        return web.json_response({**describe(machine), "access_token": machine.token}, status=201)

    async def _update(self, request, body):
        require_fields(body, **SETTINGS)
        require(body, "nothing to update")
        check_settings(body)
        machine = self._find(request)
        if "network" in body:
            require(describe(machine)["status"] == "active", "Sandbox must be active", 409)
            require(not firewall.overlap(body["network"].get("allow_out") or []), "Internal server error", 500)
        machine.settings.update(body)
        machine.metadata = body.get("metadata", machine.metadata)
        if machine.state == "running":
            self._schedule_pause(machine)
        return web.Response(status=204)

    async def _info(self, request, body):
        return web.json_response(describe(self._find(request)))

    async def _activate(self, request, body):
        machine = self._find(request)
        if machine.state == "paused":
            self.require_room()
            machine.resume()
            self._schedule_pause(machine)
        return web.json_response({**describe(machine), "access_token": machine.token})

    async def _pause(self, request, body):
        """It takes a while, and the sandbox keeps its place in the quota meanwhile."""
        machine = self._find(request)
        require(machine.state == "running", "Sandbox is not in a valid state", 409)
        if request.headers.get("Prefer") == "respond-async":
            machine.set_timer(time.time() + PAUSING_SECONDS, self.end_lease)
            return web.json_response({"status": "pausing"}, status=202)
        await asyncio.sleep(PAUSING_SECONDS)
        if machine.state == "running":
            self.end_lease(machine)
        return web.Response(status=204)

    async def _delete(self, request, body):
        await self.delete(self._find(request))
        return web.Response(status=204)

    async def _list(self, request, body):
        query = request.query
        require(1 <= int(query.get("limit", 1)) <= MAX_PAGE, f"limit must be from 1 to {MAX_PAGE}")
        wanted = {key.removeprefix("metadata."): value for key, value in query.items() if key.startswith("metadata.")}
        statuses = query.get("status", "starting,active,paused")
        matches = [each for each in map(describe, self.existing(wanted)) if each["status"] in statuses]
        page = matches[int(query.get("offset", 0)) :][: int(query.get("limit", len(matches)))]
        return web.json_response(page[: self.switches.page_size])

    async def _snapshot(self, request, body):
        require_fields(body, kind=str, name=str, idempotency_key=str)
        require(1 <= len(body.get("name", "-")) <= 64, "name must be 1 to 64 characters")
        key = body.get("idempotency_key") or uuid.uuid4()
        snapshot_id = str(uuid.uuid5(uuid.NAMESPACE_OID, f"{request.match_info['id']} {key}"))
        if snapshot_id in self.snapshots:
            await self.snapshots[snapshot_id].taken
            return web.json_response(describe_snapshot(self.snapshots[snapshot_id]))
        has_room = len(self.snapshots) < self.switches.snapshot_quota
        require(has_room, "team has reached its snapshot limit", 429, "too_many_snapshots")
        snapshot = await self.take_snapshot(self._find(request), snapshot_id, body.get("name"))
        return web.json_response(describe_snapshot(snapshot), status=201)

    async def _list_snapshots(self, request, body):
        """The only listing that there is. The sandbox need not exist any more."""
        found = [each for each in self.snapshots.values() if each.source_id == request.match_info["id"]]
        return web.json_response(list(map(describe_snapshot, reversed(found))))

    async def _delete_snapshot(self, request, body):
        require(request.match_info["snapshot"] in self.snapshots, "Snapshot not found", 404)
        self.delete_snapshot(request.match_info["snapshot"])
        return web.Response(status=204)

    # The data plane.

    def addressee(self, request):
        return request.headers.get("X-Superserve-Sandbox-Id") or request.host.partition(".")[0].removeprefix("boxd-")

    def admit(self, request, machine):
        require(machine, "sandbox not found", 404, "sandbox_route_stale")
        protocols = request.headers.get("Sec-WebSocket-Protocol", "").replace(",", " ").split()
        known = request.headers.get("X-Access-Token") == machine.token or f"token.{machine.token}" in protocols
        require(known, "invalid access token", 401)
        require(machine.state == "running", "sandbox is paused", 503, "sandbox_unavailable")
        return machine

    async def _upload(self, request, machine):
        path, data = request.query["path"], await request.read()
        self.write_file(machine, path, data)
        return web.json_response({"path": path, "size": len(data)})

    async def _run(self, request, machine):
        return Session(self, request, machine).serve


def name_update(body):
    return "renew" if "timeout_seconds" in body else "network" if "network" in body else "update"


def describe(machine):
    is_starting = time.time() < machine.settings.get("active_from", 0)
    return {
        **{name: value for name, value in machine.settings.items() if name in SETTINGS or name == "name"},
        "id": machine.id,
        "status": "paused" if machine.state != "running" else "starting" if is_starting else "active",
        "metadata": machine.metadata,
        "created_at": timestamp(machine.created),
    }


def describe_snapshot(snapshot):
    known = {"id": snapshot.id, "sandbox_id": snapshot.source_id, "name": snapshot.name}
    return {**known, "kind": "mem+fs", "status": "ready", "created_at": timestamp(snapshot.created)}


def check_settings(body):
    for name, low, high in (("timeout_seconds", 1, 7 * DAY), ("auto_delete_seconds", 0, 30 * DAY)):
        require(body.get(name) is None or low <= body[name] <= high, f"{name} must be from {low} to {high}")
    require(body.get("preview_access", "public") in ("public", "private"), "preview_access must be public or private")
    metadata = body.get("metadata", {})
    check_map("metadata", metadata, max_value=2048, max_total=16 * 1024)
    require(not any(key.startswith(("superserve.", "_superserve")) for key in metadata), "reserved metadata key")
    network = body.get("network", {})
    require_fields(network, allow_out=list, deny_out=list)
    require(not any(":" in rule for rules in network.values() for rule in rules or ()), "IPv6 rules are not supported")


def check_map(name, mapping, max_value, max_total):
    require_strings(name, mapping)
    sizes = [(len(key.encode()), len(value.encode())) for key, value in mapping.items()]
    require(len(sizes) <= 64 and sum(map(sum, sizes)) <= max_total, f"{name} is too large")
    require(all(1 <= key <= 256 and value <= max_value for key, value in sizes), f"{name} has an entry of a bad size")
