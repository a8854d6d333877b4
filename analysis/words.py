"""Values, counts and lists as a reader sees them."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from grlora.config.text import setting_text


def describe(value: Any) -> str:
    """A setting's value as a table shows it."""
    if isinstance(value, str | list | bool):
        return setting_text(value)
    if pd.isna(value):
        return "null"
    return f"{value:.0f}" if float(value).is_integer() else f"{value:.4g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def joined(items: Sequence[str]) -> str:
    return f"{', '.join(items[:-1])} and {items[-1]}" if len(items) > 1 else "".join(items)


def quoted(label: str) -> str:
    """A setting's label inside a sentence, where its own commas would mislead."""
    return f'"{label}"' if "," in label else label
