"""The `sandbox-rlm` command: `doctor`, `list`, `reap` and `show`."""

import argparse
import asyncio
import functools
import itertools
import json
import logging
import os
import re
import shlex
import sys
import textwrap
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Protocol, TypeVar, cast

from .. import __version__, backends
from ..backends import Backend, BackendError, Listing
from ..backends.base import CanList, CanSnapshot
from ..lifecycle import OURS, SESSION_TAG, our_snapshots, retrying
from ..watching import display, records
from . import doctor

T = TypeVar("T")

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_RETRY_SECONDS = 5
_NOTHING_TO_LIST = (
    "The {} backend leaves nothing to list or reap: its sandboxes end with the program that made them.\n"
    "To look elsewhere, add --backend e2b, --backend docker or the like, or set SANDBOX_RLM_BACKEND."
)


class _Listable(Backend, CanList, Protocol):
    pass


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        succeeded = options.run(options)
        sys.stdout.flush()
    except (BackendError, ValueError) as error:
        print(f"sandbox-rlm: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit complains too
        return 1
    except KeyboardInterrupt:
        print("sandbox-rlm: interrupted", file=sys.stderr)
        return 130
    return 0 if succeeded else 1


def _doctor(options: argparse.Namespace) -> bool:
    say = functools.partial(print, file=sys.stderr if options.json else sys.stdout, flush=True)

    def show(result: doctor.Result) -> None:
        seconds = "" if result.seconds is None else f"{result.seconds:.2f} s"
        status = result.status.upper() if result.status == "failed" else result.status
        text = f"{result.detail}\nWhat to do: {result.advice}" if result.advice else result.detail
        head = f"{status:8} {result.name:13} {seconds:>8}  "
        say(head + textwrap.indent(text, " " * len(head)).lstrip())

    backend = backends.resolve(options.backend)
    examination = doctor.Examination(backend, options.template, options.lease, options.timeout)
    say(f"Checking the {backend.name} backend with one sandbox.")
    passed = examination.run(show)
    say("All checks that apply passed." if passed else "Not all checks passed.")
    if options.json:
        print(json.dumps(examination.report(), indent=2))
    return passed


def _list(options: argparse.Namespace) -> bool:
    if backend := _listable(options.backend):
        print(_tables(_ours(backend)) or f"No sandbox on {backend.name} was made by sandbox-rlm.")
    return True


def _reap(options: argparse.Namespace) -> bool:
    if options.all == (options.session is not None or options.older_than is not None):
        options.refuse("say which sandboxes: --session TAG, --older-than AGE, both of these, or --all by itself")
    if not (backend := _listable(options.backend)):
        return True
    # The whole list comes first, because deleting shifts a provider's pages.
    chosen = [
        (kind, sandbox)
        for kind, sandbox in _ours(backend)
        if (options.session is None or sandbox.tags.get(SESSION_TAG) == options.session)
        and (options.older_than is None or _age(sandbox) > options.older_than)
    ]
    if not chosen:
        print(f"No sandbox on {backend.name} matches.")
        return True
    if options.dry_run:
        print(f"{_tables(chosen)}\nWould delete {len(chosen)} on {backend.name}.")
        return True
    deleted = sum(_delete(backend, kind, sandbox) for kind, sandbox in chosen)
    print(f"Deleted {deleted} of {len(chosen)} on {backend.name}.")
    return deleted == len(chosen)


def _show(options: argparse.Namespace) -> bool:
    if records.is_entry(options.path):
        display.replay(records.read_entry(options.path))
        return True
    entries, are_all_read = records.entries_in(options.path), True
    for entry in entries:
        try:
            display.list_call(records.read_entry(entry))
        except ValueError as error:
            print(f"sandbox-rlm: {display.inert(str(error))}", file=sys.stderr)
            are_all_read = False
    if not entries:
        print(f"{options.path} holds no record of a call. The record_dir option makes them.")
    elif sys.stdout.isatty():
        print(display.inert(f"\nTo replay a call, name its entry: sandbox-rlm show {shlex.quote(str(entries[-1]))}"))
    return are_all_read


def _listable(name: str | None) -> _Listable | None:
    backend = backends.resolve(backends.name_of(name))
    if isinstance(backend, CanList):
        return cast(_Listable, backend)
    print(_NOTHING_TO_LIST.format(backend.name))
    return None


def _ours(backend: _Listable) -> list[tuple[str, Listing]]:
    """Sandboxes and then snapshots, which cannot be deleted while in use. The oldest of each kind comes first."""
    found = [("sandbox", each) for each in _patiently(lambda: backend.list(OURS))]
    if isinstance(backend, CanSnapshot):
        found += [("snapshot", each) for each in _patiently(lambda: our_snapshots(backend))]
    ours = [(kind, each) for kind, each in found if OURS.items() <= each.tags.items()]  # in case a filter is ignored
    return sorted(ours, key=lambda pair: (pair[0], pair[1].created))


def _delete(backend: _Listable, kind: str, sandbox: Listing) -> bool:
    delete = backend.delete if kind == "sandbox" else cast(CanSnapshot, backend).delete_snapshot
    try:
        _patiently(lambda: delete(sandbox.id))
    except BackendError as error:
        print(f"sandbox-rlm: could not delete {sandbox.id}: {error}", file=sys.stderr)
        return False
    print(f"Deleted {sandbox.id}", flush=True)
    return True


def _patiently(request: Callable[[], T]) -> T:
    async def attempt() -> T:
        return request()

    return asyncio.run(retrying(attempt, "reach the provider", time.monotonic() + _RETRY_SECONDS, logging.INFO))


def _age(sandbox: Listing) -> float:
    return (datetime.now(UTC) - sandbox.created).total_seconds()


def _tables(found: Sequence[tuple[str, Listing]]) -> str:
    kinds = itertools.groupby(found, key=lambda pair: pair[0])
    return "\n\n".join(_table(kind, [each for _, each in pairs]) for kind, pairs in kinds)


def _table(kind: str, sandboxes: Sequence[Listing]) -> str:
    rows = [(kind.upper(), "SESSION", "AGE")]
    rows += [(each.id, each.tags.get(SESSION_TAG) or "-", _format_duration(_age(each))) for each in sandboxes]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _format_duration(seconds: float) -> str:
    for (unit, size), (smaller_unit, smaller_size) in itertools.pairwise(_UNITS.items()):
        if seconds >= size:
            return f"{seconds // size:.0f}{unit}{seconds % size // smaller_size:.0f}{smaller_unit}"
    return f"{max(int(seconds), 0)}s"


def _duration(text: str) -> float:
    part = r"(\d+(?:\.\d+)?)([dhms])"
    if not re.fullmatch(f"(?:{part})+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a duration such as 90s, 30m, 2h, 1d or 1h30m")
    return sum(float(number) * _UNITS[unit] for number, unit in re.findall(part, text))


def _wait(text: str) -> float:
    if not 1 <= (seconds := _duration(text)) <= _UNITS["h"]:
        raise argparse.ArgumentTypeError(f"{text!r} is not between 1s and 1h")
    return seconds


def _not_blank(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("must not be empty")
    return text


def _parser() -> argparse.ArgumentParser:
    description = "Check a backend, clean up after a crash, or look at recorded calls."
    parser = argparse.ArgumentParser(prog="sandbox-rlm", description=description)
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable[[argparse.Namespace], bool], summary: str) -> Callable[..., object]:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(run=run, refuse=command.error)
        command.add_argument("--backend", choices=backends.BY_NAME, help="default: SANDBOX_RLM_BACKEND, else local")
        return command.add_argument

    option = command("doctor", _doctor, "Start one sandbox and check that everything works in it.")
    option("--template", metavar="NAME", type=_not_blank, help="the provider's template to check")
    option("--json", action="store_true", help="print a report with versions and no secrets; progress goes to stderr")
    option("--lease", metavar="TIME", type=_wait, default="20s", help="the lease to outlive (default: %(default)s)")
    option("--timeout", metavar="TIME", type=_wait, default="60s", help="the limit on each wait (default: %(default)s)")

    command("list", _list, "Show the sandboxes and snapshots that sandbox-rlm made.")

    option = command("reap", _reap, "Delete sandboxes and snapshots that sandbox-rlm made, even if they are in use.")
    option("--session", metavar="TAG", type=_not_blank, help="those with exactly this session_id")
    option("--older-than", metavar="AGE", type=_duration, help="those created longer ago than 90s, 30m, 2h, 1d, ...")
    option("--all", action="store_true", help="all of them")
    option("--dry-run", action="store_true", help="show them and delete nothing")

    summary = "List the calls in a record_dir, or replay one of them."
    show = commands.add_parser("show", help=summary, description=summary)
    show.add_argument("path", type=Path, metavar="DIRECTORY", help="a record_dir, or one entry in it")
    show.set_defaults(run=_show)
    return parser
