"""Calls to an OpenAI-compatible server: what to send, what to retry, and when to give up."""

import ipaddress
import math
import os
import random
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import httpx2
import openai

from warpwright.agent.settings import ModelSettings
from warpwright.errors import MachineError, UsageError

OPENAI_URL = "https://api.openai.com/v1"
FIRST_CONTACT_SECONDS = 10.0  # how long a server that has never answered may keep failing
FIRST_PAUSE_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 60.0
LEAST_OUTPUT_TOKENS = 2048  # a kernel does not fit in fewer

_NO_QUOTA = re.compile(r"insufficient_quota|exceeded your current quota|insufficient credits|billing_hard_limit", re.I)
_TOO_LONG = re.compile(r"context.(length|size|window)|too long|too many tokens|maximum model length", re.I)
_CAP = re.compile(r"max_(completion_|output_)?tokens|in the completion|in the output")
_TOO_LARGE = re.compile(r"too large|at most|less than|maximum|exceed|range|<=", re.I)


@dataclass(frozen=True)
class Reply:
    text: str
    truncated: bool = False
    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    cost: float | None = None  # only where the server states it


class NoReplyError(Exception):
    """The request went out and nothing came back, so it may have been billed."""


class PromptTooLongError(Exception):
    """The server refused the prompt for its length."""


class Model:
    """One model on one server. Many threads may call `complete` at once."""

    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings
        self.patience = math.inf  # the seconds of outage to wait through, once the server has answered
        self.note: Callable[[str], None] = lambda text: None  # hears of outages
        url = settings.base_url or os.environ.get("OPENAI_BASE_URL") or OPENAI_URL
        try:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError
        except ValueError:
            raise UsageError("the base URL must look like http://localhost:8000/v1") from None
        self.where = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        key = os.environ.get("OPENAI_API_KEY", "").strip()
        official = parts.hostname == urlsplit(OPENAI_URL).hostname
        if official and not key:
            raise UsageError("set OPENAI_API_KEY, or name another server with --base-url")
        if not (key.isascii() and key.isprintable()):
            raise UsageError("OPENAI_API_KEY holds characters that no key has")
        # Local servers take placeholders such as "EMPTY", which are no secret and may occur in a kernel.
        self._secrets = [secret for secret in (key, parts.password) if secret and len(secret) >= 8]
        self._client = openai.OpenAI(
            base_url=url,
            api_key=key or "none",
            max_retries=0,
            timeout=httpx2.Timeout(settings.timeout, connect=min(settings.timeout, 10.0)),
            http_client=openai.DefaultHttpxClient(trust_env=not _is_loopback(parts.hostname)),
        )
        # OpenAI's reasoning models refuse the older name, and some other servers ignore the newer one.
        names = ["max_completion_tokens", "max_tokens"] if official else ["max_tokens", "max_completion_tokens"]
        self._cap_names = ["max_output_tokens"] if settings.responses else names
        self._cap = settings.max_output_tokens
        self._answered = False
        self._down_since: float | None = None
        self._closed = threading.Event()

    def close(self) -> None:
        self._closed.set()
        self._client.close()

    def served(self) -> list[str] | None:
        """The names of the server's models, which cost no tokens to ask for; None if it keeps no such list."""
        try:
            listing = self._client.models.with_raw_response.list().http_response.json()
            return [str(model["id"]) for model in listing["data"]]
        except openai.APIStatusError as error:
            if error.status_code in (404, 405):
                return None
            kind = UsageError if error.status_code in (401, 403) else MachineError
            raise kind(f"{self.where} answered HTTP {error.status_code}: {self._clean(str(error.body))}") from None
        except openai.APIConnectionError as error:
            raise MachineError(f"cannot reach {self.where}: {self._clean(str(error.__cause__ or error))}") from None
        except (ValueError, LookupError, TypeError):
            raise MachineError(f"{self.where} answers, but not as an OpenAI-compatible server") from None

    def complete(self, prompt: str, max_tokens: int, sent: Callable[[bool], None] = lambda _: None) -> Reply:
        """One reply. Only requests that cannot have been billed are repeated; `sent` hears whether one is out."""
        while True:
            cap_name, cap = self._cap_names[0], min(max_tokens, self._cap)
            sent(True)
            try:
                reply = self._request(prompt, cap_name, cap)
            except openai.APIStatusError as error:
                sent(False)
                self._refused(error, cap_name, cap)
            except openai.APIConnectionError as error:
                cause = self._clean(str(error.__cause__ or error)) or "the connection broke"
                if not isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError):
                    silent = isinstance(error, openai.APITimeoutError)
                    cause = f"no reply in {self.settings.timeout:g} s" if silent else cause
                    self._pause(cause)
                    raise NoReplyError(cause) from None
                sent(False)
                if not self._answered:
                    raise MachineError(f"cannot reach the model server at {self.where}: {cause}") from None
                self._pause(cause)
            except (ValueError, LookupError, TypeError, AttributeError):
                # Gateways answer 200 with an error object or a web page when the server behind them fails.
                self._pause(cause := "its answer is not a completion")
                raise NoReplyError(cause) from None
            else:
                self._answered, self._down_since = True, None
                return reply

    def _request(self, prompt: str, cap_name: str, cap: int) -> Reply:
        """Nothing optional is sent: servers disagree on `temperature`, `top_p` and null fields."""
        effort = self.settings.effort
        options: dict[str, Any] = {"model": self.settings.name, cap_name: cap}
        if self.settings.responses:
            options |= {"input": prompt, "store": False} | ({"reasoning": {"effort": effort}} if effort else {})
            body = self._client.responses.with_raw_response.create(**options).http_response.json()
            content, reasoning, truncated = _read_response(body)
        else:
            options |= {"messages": [{"role": "user", "content": prompt}]}
            options |= {"reasoning_effort": effort} if effort else {}
            body = self._client.chat.completions.with_raw_response.create(**options).http_response.json()
            content, reasoning, truncated = _read_chat(body)
        usage = body.get("usage") or {}
        tokens_in = _figure(usage, "prompt_tokens", "input_tokens")
        tokens_out = _figure(usage, "completion_tokens", "output_tokens")
        cached = _figure(usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}, "cached_tokens")
        details = usage.get("completion_tokens_details") or usage.get("output_tokens_details") or {}
        thought = _figure(details, "reasoning_tokens")
        return Reply(
            text=self._redact(content if content.strip() else reasoning),
            # llama.cpp's Responses endpoint calls a reply complete when it has hit the cap.
            truncated=truncated or (self.settings.responses and (tokens_out or 0) >= cap),
            input_tokens=int(tokens_in) if tokens_in else None,
            output_tokens=None if tokens_out is None or not tokens_in else int(tokens_out),
            cached_tokens=None if cached is None else int(cached),
            reasoning_tokens=None if thought is None else int(thought),
            cost=_figure(usage, "cost"),
        )

    def _refused(self, error: openai.APIStatusError, cap_name: str, cap: int) -> None:
        """Return if the request is worth repeating, after changing it or waiting."""
        status, whole = error.status_code, str(error.body)
        detail = error.body.get("message", whole) if isinstance(error.body, dict) else whole
        said = f"HTTP {status}: {self._clean(str(detail))}"
        if status == 402 or _NO_QUOTA.search(whole):
            raise MachineError(f"the account at {self.where} has no quota left ({said})") from None
        if status in (401, 403):
            raise UsageError(f"{self.where} refused the key; check OPENAI_API_KEY ({said})") from None
        if status in (408, 409, 429) or status >= 500:
            self._answered |= status == 429
            self._pause(said, _retry_after(error.response.headers))
        elif _CAP.search(whole) and _TOO_LARGE.search(whole) and cap > LEAST_OUTPUT_TOKENS:
            self._cap = min(self._cap, max(cap // 2, LEAST_OUTPUT_TOKENS))
        elif status == 413 or _TOO_LONG.search(whole):
            self._cap = self.settings.max_output_tokens  # a shorter prompt leaves more room
            raise PromptTooLongError(said) from None
        elif cap_name in whole and cap_name != self._cap_names[-1]:
            self._cap_names = self._cap_names[-1:]
        else:
            raise UsageError(f"{self.where} refused the request for model {self.settings.name} ({said})") from None

    def _pause(self, cause: str, at_least: float = 0.0) -> None:
        now, since = time.monotonic(), self._down_since
        if since is None:
            self._down_since = since = now
            if self._answered:
                self.note(f"The model server is not answering ({cause}); waiting for it.")
        if now - since > (self.patience if self._answered else FIRST_CONTACT_SECONDS):
            raise MachineError(f"the model server at {self.where} has been failing for {now - since:.0f} s ({cause})")
        # Waiting as long as the outage has lasted doubles the pause, however many threads share it.
        pause = min(max(now - since, FIRST_PAUSE_SECONDS), LONGEST_PAUSE_SECONDS) * random.uniform(0.75, 1.0)
        if self._closed.wait(max(pause, at_least)):
            raise MachineError("the search has ended")

    def _redact(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[key]")
        return text.encode(errors="replace").decode()  # JSON can carry lone surrogates, and SQLite cannot

    def _clean(self, text: str) -> str:
        return " ".join(self._redact(text).split())[:300]


def _read_chat(body: Any) -> tuple[str, str, bool]:
    choice = body["choices"][0]
    message = choice["message"]
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    return _text(message.get("content")), _text(reasoning), choice.get("finish_reason") == "length"


def _read_response(body: Any) -> tuple[str, str, bool]:
    if body.get("status") == "failed":
        raise ValueError("the response failed")
    content, reasoning = (
        "".join(_text(item.get("content")) for item in body["output"] if item.get("type") == kind)
        for kind in ("message", "reasoning")
    )
    return content, reasoning, body.get("status") == "incomplete"


def _text(content: Any) -> str:
    """Content is a string, null, or a list of parts."""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content or [])


def _figure(usage: dict[str, Any], *names: str) -> float | None:
    values = (usage.get(name) for name in names)
    return next((value for value in values if isinstance(value, int | float) and 0 <= value < 1e12), None)


def _retry_after(headers: httpx2.Headers) -> float:
    """Seconds; a date falls back on the usual pause."""
    try:
        seconds = float(headers.get("retry-after", 0))
    except ValueError:
        return 0.0
    return min(seconds, 3600.0) if math.isfinite(seconds) else 0.0


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
