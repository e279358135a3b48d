"""Host tools, as the guest calls them."""

import asyncio
import contextvars
import functools
import inspect
import threading

import dspy
import pytest
from dspy.utils.callback import BaseCallback

from tests.support import error_of, eventually, terminal


def search(query: str, limit: int = 10, *, order: str = "date") -> list[str]:
    """Find things."""
    return [query, limit, order]


@pytest.mark.once
def test_every_kind_of_argument_works(make):
    def anything(first, /, *rest, name=None, **options):
        return first, rest, name, options

    @functools.wraps(search)
    def keywords_only(**kwargs):
        return search(**kwargs)

    async def later(n):
        await asyncio.sleep(0)
        return n + 1

    box = make(
        {"anything": anything, "wrapped": keywords_only, "later": later, "largest": max, "tool": dspy.Tool(search)}
    )
    assert box("anything(1, 2, 3, name='n', self=4, first=5)") == (1, (2, 3), "n", {"self": 4, "first": 5})
    assert box("wrapped('q', 3, order='name')") == ["q", 3, "name"]
    assert box("tool('q', 3)") == ["q", 3, "date"]
    assert box("later(1), largest(1, 2)") == (2, 2)
    assert "TypeError" in error_of(box, "wrapped('q', query='r')")


@pytest.mark.once
def test_a_stub_looks_like_its_tool(make):
    box = make({"find": search})
    described = box("import inspect; find.__name__, find.__doc__, str(inspect.signature(find))")
    assert described == ("find", "Find things.", str(inspect.signature(search)))


@pytest.mark.once
def test_a_secret_default_stays_on_the_host(make):
    def fetch(url, api_key, database="postgres://user:hunter2@host/db"):
        return len(api_key)

    box = make({"fetch": functools.partial(fetch, api_key="hunter2hunter2")})
    assert "hunter2" not in box("import inspect; str(inspect.signature(fetch))")
    assert box("fetch('u')") == 14


@pytest.mark.once
def test_tools_are_read_at_every_step(box):
    box.tools["a"] = lambda: 1
    assert box("old = a; a()") == 1
    box.tools["a"] = lambda: 2
    assert box("a(), old()") == (2, 2)
    del box.tools["a"]
    assert "NameError" in error_of(box, "a()")
    assert "no tool named 'a'" in error_of(box, "old()")


@pytest.mark.once
def test_32_calls_run_at_once_and_the_rest_wait(make):
    together, running, most = threading.Barrier(32, timeout=60), set(), []

    def meet(n):
        running.add(n)
        most.append(len(running))
        together.wait()
        running.remove(n)
        return n

    box = make({"meet": meet})
    code = "from concurrent.futures import ThreadPoolExecutor\nlist(ThreadPoolExecutor(96).map(meet, range(96)))"
    assert box(code) == list(range(96))
    assert max(most) == 32


@pytest.mark.once
def test_tools_run_in_the_callers_context_even_inside_a_running_loop(make):
    user = contextvars.ContextVar("user")

    async def who_async():
        return user.get()

    box = make({"who": lambda: user.get(), "who_async": who_async})

    async def notebook_cell(name):
        user.set(name)
        return box("who(), who_async()")

    assert [asyncio.run(notebook_cell(name)) for name in "ab"] == [("a", "a"), ("b", "b")]


@pytest.mark.once
def test_a_tools_error_can_be_caught_by_its_built_in_type(make):
    class Missing(KeyError):
        pass

    errors = [ValueError("bad"), Missing("k"), FileNotFoundError(2, "gone", "f"), KeyError(object), StopIteration()]
    errors += [UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), ExceptionGroup("several", [ValueError()])]

    def fail(index):
        raise errors[index]

    box = make({"fail": fail})
    for index, error in enumerate(errors):
        kind = {Missing: "KeyError", ExceptionGroup: "Exception"}.get(type(error), type(error).__name__)
        caught = box(f"try: fail({index})\nexcept {kind} as e: caught = type(e).__name__, str(e)\ncaught")
        assert caught == (type(error).__name__, str(error))
    assert error_of(box, "fail(0)").endswith("ValueError: bad")
    errors.append(type("Mute", (Exception,), {"__str__": lambda self: self.missing})())
    assert "Mute" in error_of(box, "fail(-1)")


@pytest.mark.parametrize("kind", [asyncio.CancelledError, KeyboardInterrupt, SystemExit])
@pytest.mark.once
def test_a_cancelled_tool_reaches_the_caller_and_ends_the_session(make, kind):
    def cancel():
        raise kind

    box = make({"cancel": cancel})
    with pytest.raises(kind):
        box("try: cancel()\nexcept BaseException: pass")
    with terminal(kind.__name__):
        box("1")


@pytest.mark.once
def test_dspy_callbacks_see_each_operation_once(make):
    events = []

    class Recorder(BaseCallback):
        pass

    for name in ("startup", "execute", "tool_call", "shutdown"):
        setattr(Recorder, f"on_interpreter_{name}_end", lambda self, name=name, **details: events.append(name))
    box = make({"tool": len}, callbacks=[Recorder()])
    box("tool('a')")
    box("1")
    box.shutdown()
    eventually(lambda: events == ["startup", "tool_call", "execute", "execute", "shutdown"])


def test_a_tools_huge_error_is_recoverable(interpreters):
    box = interpreters({"parse": lambda: {}["\0" * 14_000_000]})
    assert "KeyError" in box("try: parse()\nexcept KeyError as error: name = type(error).__name__\nname")


def test_threads_get_large_results_while_a_large_input_is_replaced(interpreters):
    box = interpreters({"text": lambda: "x" * 300_000}, start_timeout=30)
    box(
        "from concurrent.futures import ThreadPoolExecutor\n"
        "sizes = ThreadPoolExecutor(8).map(lambda _: len(text()), range(200))"
    )
    for n in range(10):
        assert box("given[0]", {"given": str(n) * 200_000}) == str(n)
    assert box("sum(sizes)") == 200 * 300_000
