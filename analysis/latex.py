"""Any text as ASCII that pdfLaTeX sets without extra packages."""

import re
import unicodedata

_MATHS = {"±": "pm", "×": "times", "÷": "div", "·": "cdot", "∞": "infty", "√": "surd", "∑": "sum", "∂": "partial"}
_MATHS |= {"≤": "leq", "≥": "geq", "≠": "neq", "≈": "approx", "∼": "sim", "∈": "in", "∝": "propto", "‖": "|"}
_MATHS |= {"→": "rightarrow", "←": "leftarrow", "↔": "leftrightarrow", "↑": "uparrow", "↓": "downarrow"}
_MATHS |= {"ℓ": "ell", "∇": "nabla", "ε": "epsilon", "ϵ": "epsilon", "µ": "mu", "✓": "surd"}
_LETTERS = {"ß": "ss", "æ": "ae", "Æ": "AE", "œ": "oe", "Œ": "OE", "ø": "o", "Ø": "O", "ł": "l", "Ł": "L"}
_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # After a line break, LaTeX would take these two for its arguments.
    "*": "{*}",
    "–": "--",
    "—": "---",
    "−": "$-$",
    "°": r"$^\circ$",
    "…": r"\dots{}",
    **dict(zip("‘’“”", ("`", "'", "``", "''"), strict=True)),
    **{letter: f"\\{name}{{}}" for letter, name in _LETTERS.items()},
    **{symbol: f"$\\{name}$" for symbol, name in _MATHS.items()},
}
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)
# The other Greek capitals look like Latin ones, and TeX has no names for them.
_GREEK = "αβγδζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"


def _character(character: str) -> str:
    if character in _ESCAPES:
        return _ESCAPES[character]
    if character.isspace():
        return " "
    if character.isascii() and character.isprintable():
        return character
    if character in _GREEK:
        name = unicodedata.name(character).split()[-1].replace("LAMDA", "LAMBDA")
        return f"$\\{name.capitalize() if character.isupper() else name.lower()}$"
    parts = unicodedata.normalize("NFD", character)
    if parts[0].isascii() and parts[0].isalpha() and parts[1:] in _ACCENTS:
        return f"\\{_ACCENTS[parts[1:]]}{{{parts[0]}}}"
    # XeLaTeX and LuaLaTeX set the character in the paper's font. pdfLaTeX has none for it, and shows its number.
    number = f"{ord(character):04X}"
    return f'\\ifdefined\\Umathchar\\symbol{{"{number}}}\\else{{[}}U+{number}]\\fi{{}}'


def latex_text(text: str) -> str:
    escaped = "".join(map(_character, unicodedata.normalize("NFC", text)))
    return re.sub(r"(?<![\w-])-(?=\d)", "$-$", escaped)
