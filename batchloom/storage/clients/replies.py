"""What a store says when it refuses a request: its code, its words, and how long to wait."""

import contextlib
import html
import json
import re
import time
from email.utils import parsedate_to_datetime
from typing import Any

from batchloom.sizes import KIB
from batchloom.storage.failures import Refusal

_MOST_BYTES = 16 * KIB
_MIN_SECRET_LENGTH = 8  # shorter parts of a request are words such as "Bearer"
_NAME_OF_LOGIN = re.compile("auth|token|key|cookie|sig|credential|policy", re.IGNORECASE)


async def refusal_in(reply: Any) -> Refusal:
    body = b""
    with contextlib.suppress(Exception):  # the status says enough
        while len(body) < _MOST_BYTES and (more := await reply.content.read(_MOST_BYTES)):
            body += more
    code, message = _code_and_message(body.decode(errors="replace"), reply.content_type)
    code = reply.headers.get("x-ms-error-code") or reply.headers.get("X-Error-Code") or code
    message = reply.headers.get("X-Error-Message") or message.strip().partition("\n")[0]

    # Stores repeat parts of a request, whose login may come from anywhere.
    sent = reply.request_info
    spelled_query = [part.partition("=")[::2] for part in sent.url.raw_query_string.split("&")]
    parts = [*sent.headers.items(), *sent.url.query.items(), *spelled_query]
    logins = " ".join(value for name, value in parts if _NAME_OF_LOGIN.search(name))
    for secret in re.split(r"[\s,=/]", logins):
        if len(secret) >= _MIN_SECRET_LENGTH:
            message = message.replace(secret, "<hidden>")
    return Refusal(reply.status, code, message, _seconds_to_wait(reply), reply.headers.get("x-amz-bucket-region", ""))


def _code_and_message(body: str, content_type: str) -> tuple[str, str]:
    code, message = (re.search(f"<{tag}>([^<]*)<", body) for tag in ("Code", "Message"))
    if code:  # S3, Azure, and whatever a signed URL leads to
        return code[1], html.unescape(message[1]) if message else ""
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        error = json.loads(body)["error"]
        if isinstance(error, str):
            return "", error
        return str((error.get("errors") or [{}])[0].get("reason", "")), str(error["message"])  # Google
    return "", "" if content_type == "text/html" or body.lstrip().startswith("<") else body


def _seconds_to_wait(reply: Any) -> float:
    """From `Retry-After`, or the `RateLimit` that the Hugging Face Hub sends instead."""
    if reply.status not in (403, 429) and reply.status < 500:
        return 0
    text = reply.headers.get("Retry-After", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return float(text)
    with contextlib.suppress(ValueError):
        sent_at = reply.headers.get("Date")  # the two clocks may differ
        now = parsedate_to_datetime(sent_at).timestamp() if sent_at else time.time()
        return max(0, parsedate_to_datetime(text).timestamp() - now)
    reset = re.search(r"\bt=(\d+)", reply.headers.get("RateLimit", ""))
    return float(reset[1]) if reset and reply.status == 429 else 0
