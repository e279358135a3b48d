"""One step's code, compiled and run as a notebook would."""

import ast
import contextlib
import contextvars
import functools
import io
import linecache
import types
import weakref
from collections.abc import Collection, Coroutine, Iterable
from typing import Any

from .stubs import AS_AWAITABLE, STOP_IF_SUBMITTED

_CO_COROUTINE = 0x80


class Cell:
    def __init__(self, code: str, filename: str, tools: Collection[str]) -> None:
        self._source = Source(filename, code)
        tree = ast.parse(code, filename)
        statements = _statements(tree)
        self.imports = [node for node in statements if isinstance(node, (ast.Import, ast.ImportFrom))]
        if "await" in code:
            _let_tools_be_awaited(tree, tools)
        _let_submit_through(statements)
        self._parts = _compile(tree, filename)
        self._source.keep_for(self._parts)
        self.awaits = any(part.co_flags & _CO_COROUTINE for part in self._parts)

    def run(self, namespace: dict[str, Any]) -> Any:
        """The value of the last expression, if the code ends in one."""
        namespace.pop("__warningregistry__", None)  # or a warning would hide one from the same line of a later step
        if self.awaits:
            return self._run_awaiting(namespace)
        value = None
        for part in self._parts:
            value = eval(part, namespace)
        return value

    def _run_awaiting(self, namespace: dict[str, Any]) -> Any:
        async def run() -> Any:
            try:
                for part in self._parts:
                    value = eval(part, namespace)
                    if part.co_flags & _CO_COROUTINE:
                        value = await value
                return value
            finally:
                settings.update(contextvars.copy_context())

        # A task has a context of its own, where decimal's and numpy's settings would be left behind.
        settings: dict[contextvars.ContextVar[Any], Any] = {}
        try:
            return _await(run())
        finally:
            for variable, value in settings.items():
                variable.set(value)


def _compile(tree: ast.Module, filename: str) -> list[types.CodeType]:
    """The statements, and then the last expression by itself, so that its value can be shown."""
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    flags, parts = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, []
    if tree.body:
        parts.append(compile(tree, filename, "exec", flags, dont_inherit=True))
    if isinstance(last, ast.Expr):
        parts.append(compile(ast.Expression(last.value), filename, "eval", flags, dont_inherit=True))
    return parts


def _statements(tree: ast.Module) -> list[ast.AST]:
    """At any depth, with the clauses that hold them. `ast.walk` would visit every expression too, which is slow."""
    found: list[ast.AST] = list(tree.body)
    for node in found:
        for block in ("body", "handlers", "cases", "orelse", "finalbody"):
            found += getattr(node, block, ())
    return found


def _let_submit_through(statements: list[ast.AST]) -> None:
    """Begin every catch-all handler with a check, so that a retry loop cannot carry on past SUBMIT."""
    for node in statements:
        if isinstance(node, ast.ExceptHandler) and (node.type is None or "BaseException" in ast.dump(node.type)):
            check = ast.Expr(ast.Call(ast.Name(STOP_IF_SUBMITTED, ast.Load()), [], []))
            node.body.insert(0, ast.fix_missing_locations(ast.copy_location(check, node)))


def _let_tools_be_awaited(tree: ast.Module, tools: Collection[str]) -> None:
    """A tool gives its result at once, even if it is async on the host. Awaiting that would fail after the tool ran."""
    for node in ast.walk(tree):
        match node:
            case ast.Await(value=ast.Call(func=ast.Name(id=name)) as call) if name in tools:
                wrapped = ast.Call(ast.Name(AS_AWAITABLE, ast.Load()), [call], [])
                node.value = ast.fix_missing_locations(ast.copy_location(wrapped, call))


@functools.cache
def _event_loop() -> Any:
    """One for all steps, since tasks, locks and queues belong to the loop that first used them."""
    import asyncio

    return asyncio.new_event_loop()


def _await(coroutine: Coroutine[Any, Any, Any]) -> Any:
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    def run_beside(*args: Any, **kwargs: Any) -> Any:
        """`asyncio.run` refuses to start inside a running loop, so it gets a thread."""
        thread = ThreadPoolExecutor(1)
        try:
            return thread.submit(run, *args, **kwargs).result()
        finally:
            thread.shutdown(wait=False)

    async def noting_where_it_stops() -> Any:
        try:
            return await coroutine
        except asyncio.CancelledError as cancelled:
            stopped_at.append(cancelled.__traceback__)
            raise

    stopped_at: list[types.TracebackType | None] = []
    loop = _event_loop()
    task = loop.create_task(noting_where_it_stops())
    run, asyncio.run = asyncio.run, run_beside
    try:
        return loop.run_until_complete(task)
    except BaseException as stop:
        # Left pending, the rest of this step would run during a later one.
        if task.cancel():
            with contextlib.suppress(asyncio.CancelledError):
                loop.run_until_complete(task)
        elif not task.cancelled():
            task.exception()  # or asyncio logs that nobody looked
        if stopped_at:
            raise stop.with_traceback(stopped_at[0]) from None
        raise
    finally:
        asyncio.run = run


# Lets tracebacks and `inspect.getsource` find the code of earlier steps.


_CO_OPTIMIZED = 0x1  # set on functions, but not on class bodies

_last_step_to_define: dict[str, "Source"] = {}


class Source:
    """A step's lines. They are forgotten with the last code that came from them, so a long session does not grow."""

    def __init__(self, filename: str, code: str) -> None:
        self.filename = filename
        lines = io.StringIO(code if code.endswith("\n") else code + "\n", newline=None).readlines()
        linecache.cache[filename] = (len(code), None, lines, filename)

    def __del__(self) -> None:
        linecache.cache.pop(self.filename, None)

    def keep_for(self, constants: Iterable[object]) -> None:
        for code in constants:
            if isinstance(code, types.CodeType):
                weakref.finalize(code, id, self)  # holds this object for as long as the code lives
                if not code.co_flags & _CO_OPTIMIZED and code.co_name.isidentifier():
                    _last_step_to_define[code.co_name] = self
                    _teach_inspect_about_classes()
                self.keep_for(code.co_consts)


@functools.cache
def _teach_inspect_about_classes() -> None:
    """`inspect` looks for a class in its module's file, and `__main__` has none."""
    import inspect

    original = inspect.getfile

    def getfile(object: Any) -> str:
        if isinstance(object, type) and object.__module__ == "__main__" and object.__name__ in _last_step_to_define:
            return _last_step_to_define[object.__name__].filename
        return original(object)

    inspect.getfile = getfile
