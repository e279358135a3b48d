"""Async tools, and calls from async programs."""

import asyncio
import contextlib
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import dspy
import httpx
import mcp
import pytest

from sandbox_rlm import SandboxInterpreter, asyncify
from tests.support import PROJECT, Scripted, error_of, eventually, needs_dspy_35, run_python, run_rlm, terminal

LOCAL = SandboxInterpreter.factory(backend="local")


@contextlib.asynccontextmanager
async def mcp_tool():
    server = mcp.StdioServerParameters(command=sys.executable, args=[str(PROJECT / "tests/mcp_server.py")])
    async with mcp.Client(server) as client:
        yield dspy.Tool.from_mcp_tool(client, (await client.list_tools()).tools[0])


def test_an_mcp_tool_works_under_asyncify_and_fails_quickly_on_a_blocked_loop(caplog):
    async def main():
        async with mcp_tool() as greet:

            def call(*steps):
                return run_rlm("n -> answer", LOCAL, *steps, tools=[greet], n=1)

            rlm = dspy.RLM("n -> answer", tools=[greet], interpreter_factory=LOCAL)
            with dspy.context(lm=Scripted(n=["greet('a')", "SUBMIT('')"])):
                results = [await rlm.acall(n=1), call("greet('a')", "SUBMIT('')")]
            if hasattr(dspy, "InterpreterPool"):
                results.append(call("import dspy; greet('a')", "SUBMIT('')"))
            assert all("sandbox_rlm.asyncify(rlm)" in result.trajectory[0]["output"] for result in results)
            assert "sandbox_rlm.asyncify" in caplog.text

            for wrap in (asyncify, dspy.asyncify):
                result = await wrap(call)("greet('a', name='b')", "SUBMIT(greet('a', 'Hi') + greet(name='b'))")
                assert "once" in result.trajectory[0]["output"] and result.answer == "Hi, aHello, b"

    asyncio.run(main())


def test_on_a_blocked_loop_a_healthy_tool_gives_its_result_and_a_stuck_one_is_explained(caplog, monkeypatch):
    monkeypatch.setattr("sandbox_rlm.session.async_tools._SLOW_SECONDS", 0.1)

    class Service:
        async def ask(self):
            self.answer = asyncio.get_running_loop().create_future()
            threading.Timer(1.2, self.answer.get_loop().call_soon_threadsafe, [self.answer.set_result, "late"]).start()
            return await self.answer

    async def main():
        service, loop = Service(), asyncio.get_running_loop()
        idle = asyncio.create_task(asyncio.sleep(1000, service))
        await asyncio.sleep(0)

        async def foreign():
            await loop.create_future()

        def by_hand():
            return asyncio.run_coroutine_threadsafe(asyncio.sleep(0), loop).result()

        factory = SandboxInterpreter.factory(execution_timeout=3)
        rlm = dspy.RLM("n -> answer", tools=[service.ask, foreign, by_hand], interpreter_factory=factory)
        with dspy.context(lm=Scripted(n=["foreign()", "by_hand()", "SUBMIT(ask())"])):
            result = await rlm.acall(n=1)
        idle.cancel()
        return result

    result = asyncio.run(main())
    assert result.answer == "late" and "sandbox_rlm.asyncify(rlm)" in result.trajectory[0]["output"]
    assert "timed out" in result.trajectory[1]["output"] and "If it is waiting for that loop" in caplog.text


@needs_dspy_35
def test_sub_agents_nested_rlms_and_threads_use_the_callers_loop():
    async def main():
        async with mcp_tool() as greet:
            nested = "dspy.RLM('inner -> answer', tools=[greet])(inner=1).answer"
            steps = "import dspy", f"SUBMIT(greet('bridge') + {nested})"
            lm = Scripted(inner=["SUBMIT(greet('nested'))"])
            result = await dspy.asyncify(run_rlm)("n -> answer", LOCAL, *steps, tools=[greet], lm=lm, n=1)
            assert result.answer == "Hello, bridgeHello, nested"

            rlm = dspy.RLM("n -> answer", tools=[greet], interpreter_factory=LOCAL)
            with dspy.context(lm=Scripted(n=["SUBMIT(greet(n))"])):
                results = await asyncify(dspy.Parallel(num_threads=2))([(rlm, {"n": "a"}), (rlm, {"n": "b"})])
            assert [result.answer for result in results] == ["Hello, a", "Hello, b"]

    asyncio.run(main())


def test_a_synchronous_program_can_share_an_http_client(interpreters):
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            self.send_response(204)
            self.end_headers()

    async def get():
        return (await client.get(f"http://127.0.0.1:{server.server_port}")).status_code

    async def blocking():  # it blocks the shared loop, so the inner tool needs another
        return interpreters({"wait": lambda: asyncio.sleep(0, "inner")})("wait()")

    client = httpx.AsyncClient(trust_env=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        first, second = (interpreters({"get": get, "blocking": blocking, "close": client.aclose}) for _ in range(2))
        assert first("[get(), get()]") + second("[get(), blocking(), get(), close()]") == [204] * 3 + [
            "inner",
            204,
            None,
        ]
        server.shutdown()


def test_the_shared_loop_survives_an_exit_and_a_fork_and_lets_the_process_end():
    script = """
        import asyncio, os, sys
        from sandbox_rlm import SandboxInterpreter

        async def leave(): sys.exit(3)

        def use(code):
            with SandboxInterpreter({"wait": lambda: asyncio.sleep(0, "ok"), "leave": leave}) as box:
                print(box(code), flush=True)

        try: use("leave()")
        except SystemExit as exit: print(exit.code, flush=True)
        if os.fork():
            os.wait()
        use("wait()")
    """
    assert run_python(script).split() == ["3", "ok", "ok"]


def test_a_stop_a_death_and_a_shutdown_cancel_async_tools(make):
    cancelled = threading.Semaphore(0)

    async def hang(then):
        try:
            if then:
                threading.Thread(target=getattr(box, then)).start()
            started.set()
            await asyncio.sleep(1000)
        except asyncio.CancelledError:
            cancelled.release()
            raise

    started = threading.Event()
    box = make({"hang": hang, "wait": lambda: started.wait(), "ok": lambda: asyncio.sleep(0, 1)})
    dying = "import os, threading; threading.Thread(target=hang, args=[None]).start(); wait(); os._exit(1)"
    for code, words in ((dying, "died"), ("hang('interrupt')", "interrupted")):
        assert words in error_of(box, code)
        assert cancelled.acquire(timeout=20) and box("ok()") == 1
    with terminal("shut down"):
        box("hang('shutdown')")
    assert cancelled.acquire(timeout=20)


class Cancellable:
    """An RLM call under `asyncify`, whose model stops at a prompt that holds `hold_at`."""

    def __init__(self, backend, step, hold_at="no prompt holds this", max_iters=1):
        self.boxes, self.prompts = [], []
        self.reached, self.go_on, self.ended = (threading.Event() for _ in range(3))
        outer = self

        class Model(Scripted):
            def _use_example(self, messages):
                outer.prompts.append(messages[-1]["content"])
                if hold_at in messages[-1]["content"]:
                    outer.reached.set()
                    outer.go_on.wait(60)
                return super()._use_example(messages)

        def factory():
            self.boxes.append(SandboxInterpreter(backend=backend))
            return self.boxes[-1]

        def reach():
            self.reached.set()

        self.lm = Model(str, n=[step])
        self.rlm = dspy.RLM("n -> answer", tools=[reach], interpreter_factory=factory, max_iters=max_iters)

    def program(self):
        try:
            with contextlib.suppress(Exception):
                self.rlm(n=1)
            self.lm("a program that carries on")
        finally:
            self.ended.set()

    def cancel_when(self, condition):
        async def main():
            with dspy.context(lm=self.lm):
                task = asyncio.create_task(asyncify(self.program)())
            await asyncio.to_thread(eventually, condition)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            await asyncio.to_thread(eventually, lambda: "ended" in repr(self.boxes[0]))
            self.go_on.set()
            assert await asyncio.to_thread(self.ended.wait, 20)

        asyncio.run(main())


def test_cancelling_stops_the_step_and_prevents_the_extract_fallback(backend):
    call = Cancellable(backend, "reach()\nwhile True: pass")
    call.cancel_when(call.reached.is_set)
    assert len(call.prompts) == 1


def test_cancelling_while_the_model_thinks_or_a_batch_waits():
    call = Cancellable("local", "print(1)", hold_at="2/9", max_iters=9)
    call.cancel_when(call.reached.is_set)
    assert len(call.prompts) == 2

    call = Cancellable("local", "llm_query_batched(['held'] * 40)", hold_at="held")
    call.cancel_when(lambda: len(call.prompts) == 1 + 8)  # DSPy sends eight at a time
    eventually(lambda: not any(thread.name.startswith("ThreadPoolExecutor") for thread in threading.enumerate()))
    assert len(call.prompts) == 1 + 8


def test_cancelling_during_the_start_leaves_no_sandbox(provider):
    provider.fail("create", "ok", delay=0.5)
    call = Cancellable(provider.name, "print(1)")
    call.cancel_when(provider.requests)
    eventually(lambda: provider.stats()["created"] == 1 and not provider.sandboxes())
    assert call.prompts == []


def test_streamify_works_with_tools_and_llm_query(caplog):
    async def echo(text: str):
        return text

    def plain(text: str):
        return text

    async def main():
        rlm = dspy.RLM("n -> answer", tools=[echo, plain], interpreter_factory=LOCAL)
        with dspy.context(lm=Scripted(str.upper, n=["SUBMIT(echo('a') + plain('b') + llm_query('c'))"])):
            return [item async for item in dspy.streamify(asyncify(rlm))(n=1)]

    assert asyncio.run(main())[-1].answer == "abC" and not caplog.text
