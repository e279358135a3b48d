"""The path of every request: log it, draw its fault, check its credentials, do the work, answer."""

import asyncio
from http import HTTPStatus

from aiohttp import web

from .faults import Fault, Refusal, require

ENTRY = web.RequestKey("entry", dict)
"""Where a request keeps its line in the log."""


class Gateway:
    def __init__(self, provider):
        self.provider = provider

    def control(self, op, handler):
        """A control-plane route to `handler(request, body)`. `op` may be a function of the body."""

        async def route(request):
            try:
                body = await request.json() if request.body_exists else None
            except ConnectionError:
                return web.Response(status=400)

            def work():
                require(request.headers.get("X-API-Key") == self.provider.api_key, "Invalid API key", 401)
                return handler(request, body)

            name = op(body) if callable(op) else op
            return await self._answer(
                request, name, request.match_info.get("id"), body, work, self.provider.switches.flaky
            )

        return route

    def data(self, op, handler):
        """A data-plane route to `handler(request, machine)`. For a stream it returns a function that serves it."""

        async def route(request):
            try:
                await request.read()
            except ConnectionError:
                return web.Response(status=400)
            sandbox_id = self.provider.addressee(request)

            def work():
                return handler(request, self.provider.admit(request, self.provider.lookup(sandbox_id)))

            return await self._answer(request, op, sandbox_id, None, work, flakiness=0)

        return route

    async def _answer(self, request, op, sandbox_id, body, work, flakiness):
        entry = request[ENTRY] = {"op": op, "sandbox": sandbox_id, "status": None, "body": body}
        self.provider.log.append(entry)
        faults = self.provider.faults
        fault = faults.draw(op, flakiness)
        if fault.delay:
            await asyncio.sleep(fault.delay)
            if (
                faults is not self.provider.faults
            ):  # There was a reset, and the next test must not inherit this request.
                fault = Fault(status=None)
        if fault.status == "ok" or fault.after_effect:
            try:
                response = await work()
            except Refusal as refusal:
                response = self._refuse(refusal)
        if fault.status is None:
            if request.transport:
                request.transport.abort()
            return web.Response()
        if fault.status != "ok":
            response = self._refuse(Refusal(fault.status, HTTPStatus(fault.status).phrase))
        if not isinstance(response, web.Response):
            entry["status"] = 101 if "Upgrade" in request.headers else 200
            try:
                return await response()
            except ConnectionError:
                return web.Response()
        entry["status"] = response.status
        return response

    def _refuse(self, refusal):
        return web.json_response(self.provider.error_body(refusal), status=refusal.status, headers=refusal.headers)
