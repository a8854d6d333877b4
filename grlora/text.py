"""Keep users' text from being taken for anything else."""

import re


def csv_text(text: str) -> str:
    """Spreadsheets run a cell that starts like a formula, unless an apostrophe comes first."""
    is_formula = text.startswith(("=", "+", "-", "@", "\t", "\r")) and not re.fullmatch(r"[+-]?[\d.]*", text)
    return f"'{text}" if is_formula else text
