"""What the two cloud backends share: an SDK imported late, a key kept out of sight, and errors made ours."""

import asyncio
import contextlib
import importlib
from collections.abc import Iterator, Sequence
from importlib import metadata
from typing import Any, ClassVar

from ..keys import ApiKey, redact
from .base import BackendError

EVERYWHERE = "0.0.0.0/0"


async def cancel(*tasks: "asyncio.Task[Any]") -> None:
    """Stop tasks, wait for them to end, and drop their errors."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


class CloudBackend:
    """Saved DSPy programs hold a pickle of these objects' attributes, so their names must not change."""

    name: str
    key_variable: ClassVar[str]
    tested_sdk_version: ClassVar[str]

    def __init__(self, api_key: str | None, allow_out: Sequence[str] | None) -> None:
        if not isinstance(api_key, str | None):
            raise TypeError(f"api_key must be a string, not {type(api_key).__name__}.")
        if allow_out is not None and (isinstance(allow_out, str) or not allow_out):
            raise ValueError("allow_out must be a list of hosts or address ranges. For no network, leave it out.")
        self._api_key = ApiKey(self.key_variable, api_key)
        self.allow_out = None if allow_out is None else list(allow_out)

    def __repr__(self) -> str:
        settings = [f"{name}={value!r}" for name, value in vars(self).items() if name[0] != "_" and value is not None]
        return f"{type(self).__name__}({', '.join(settings)})"

    def _sdk(self) -> Any:
        try:
            return importlib.import_module(self.name)
        except ImportError as error:
            raise BackendError(
                f"The {self.name} backend needs its SDK ({error}). Run `pip install {self.name}`, "
                f"or `pip install '.[{self.name}]'` in a clone of sandbox-rlm."
            ) from None

    def sdk_private(self, owner: object, name: str) -> Any:
        """A private attribute of one of the SDK's objects. Any release may drop it, and no retry would help."""
        if not hasattr(owner, name):
            raise BackendError(
                f"sandbox-rlm cannot use {self.name} {metadata.version(self.name)}, whose {type(owner).__name__} has "
                f"no {name}. Run `pip install {self.name}=={self.tested_sdk_version}`, or upgrade sandbox-rlm."
            )
        return getattr(owner, name)

    def _key(self) -> str:
        key = self._api_key.reveal()
        if not key:
            raise BackendError(
                f"The {self.name} backend has no API key. Set {self.key_variable}, "
                f"or pass backend={type(self).__name__}(api_key=...). A saved program never holds its key."
            )
        if not (key.isascii() and key.isprintable()):
            raise BackendError(f"The {self.name} API key has characters that no key has. Check {self.key_variable}.")
        return key

    @contextlib.contextmanager
    def translating(self) -> Iterator[None]:
        """Turn whatever the SDK raises into a `BackendError`. The original is dropped, as it may quote the key."""
        try:
            yield
        except BackendError:
            raise
        except Exception as error:
            kind, advice = self._classify(error)
            said = redact(f"{type(error).__name__}: {error}", [self._api_key.reveal()])[:500].rstrip(". \n")
            raise kind(f"{said}. {advice}".strip()) from None

    def _classify(self, error: Exception) -> tuple[type[BackendError], str]:
        """Which of our errors this is, and what the user can do about it."""
        raise NotImplementedError
