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
            return await self._answer(request, name, request.match_info.get("id"), body, work)

        return route

    def data(self, op, handler, streamed_body=False):
        """A data-plane route to `handler(request, machine)`. For a stream it returns a function that serves it."""

        async def route(request):
            try:
                if not streamed_body or self.provider.switches.buffers_requests:
                    await request.read()
            except ConnectionError:
                return web.Response(status=400)
            sandbox_id = self.provider.addressee(request)

            def work():
                return handler(request, self.provider.admit(request, self.provider.lookup(sandbox_id)))

            return await self._answer(request, op, sandbox_id, None, work)

        return route

    async def fault_in_stream(self, op):
        """What happens to one piece of an open stream. There are many, so each has a tenth of the flakiness."""
        return await self._draw(op, self.provider.switches.flaky / 10)

    async def _draw(self, op, flakiness):
        faults = self.provider.faults
        fault = faults.draw(op, flakiness)
        if fault.delay:
            await asyncio.sleep(fault.delay)
        was_reset = faults is not self.provider.faults  # The next test must not inherit this request.
        return Fault(status=None) if was_reset else fault

    async def _answer(self, request, op, sandbox_id, body, work):
        entry = request[ENTRY] = {"op": op, "sandbox": sandbox_id, "status": None, "body": body}
        self.provider.log.append(entry)
        fault = await self._draw(op, self.provider.switches.flaky)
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
