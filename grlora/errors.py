"""The failures that users are told about in a sentence, with no traceback."""

import difflib
import errno
import re
from collections.abc import Iterable, Sequence

ATTEMPTS = 4  # At one task, when its process dies.
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


class InputError(ValueError):
    """A setting, file or folder that cannot be used. The message names it and says the fix."""


class DivergedError(RuntimeError):
    """Training produced a value that is not finite."""


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a misspelt name, with the nearest known one."""
    known = sorted(known)
    nearest = difflib.get_close_matches(name, known, n=1) or [k for k in known if k.endswith(f".{name}")]
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(known)}."
    return InputError(f"Unknown {kind} {name!r}. {hint}")


def listed(items: Sequence[object], most: int = 10) -> str:
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(repr(str(item)) for item in items[:most]) + more


def redact(text: str) -> str:
    """`text` without the credentials of any URI in it."""
    text = re.sub(r"(?<=://)[^\s/:@]*(:[^\s]*)?@", "", text)
    return re.sub(r"(?i)([?&][\w-]*(?:password|pwd|secret|token|key|signature)[\w-]*=)[^&\s]+", r"\1***", text)


def explain(error: BaseException) -> str:
    """A failure's cause, in one line for a table."""
    kind = "" if isinstance(error, InputError | DivergedError) else f"{type(error).__name__}: "
    return redact(kind + " ".join(str(error).split()))[:500]
