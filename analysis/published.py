"""The papers' own figures, and which runs may stand beside them."""

import json
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

import pandas as pd

from grlora_analysis.data import Setting, Study
from grlora_analysis.stats import Spread, spread

METHOD_TITLES = {
    title.lower(): title
    for titles in (
        ("GR-LoRA", "E-GR-LoRA", "LoRA-DRS", "InfLoRA", "SLCA", "L2P", "DualPrompt", "CODA-Prompt", "EASE", "SSIAT"),
        ("CL-LoRA", "MOS", "MACIL", "GPM", "IRGP", "IRGP-Exp", "TRGP", "TRGP-Reg", "OWM", "EWC", "ER", "A-GEM"),
        ("Frozen", "Joint", "Single-task"),
    )
    for title in titles
} | {"single-lora": "Single LoRA", "sequential-lora": "Sequential LoRA", "lora-drs-original": "LoRA-DRS, its authors'"}


class Published(NamedTuple):
    method: str
    last: Spread
    average: Spread
    gmacs: float
    trainable_millions: float
    source: str


def _spread(mean: float, std: float) -> Spread:
    """The papers that give a deviation give it over three trials."""
    return spread([mean]) if pd.isna(std) else Spread(mean, std, 3)


@cache
def _by_protocol() -> dict[tuple[str, str], dict[str, Published]]:
    with files("grlora_analysis").joinpath("published.csv").open() as stream:
        lines = pd.read_csv(stream).to_dict("records")
    found: dict[tuple[str, str], dict[str, Published]] = {}
    for line in lines:
        last, average = (_spread(line[name], line[f"{name}_std"]) for name in ("last", "average"))
        figures = Published(line["method"], last, average, line["gmacs"], line["trainable_millions"], line["source"])
        found.setdefault((line["preset"], line["changed"]), {})[line["method"]] = figures
    return found


def changes(study: Study, setting: Setting) -> dict[str, Any]:
    """How a setting differs from its preset, apart from the images that a study holds out by itself."""
    changed: dict[str, Any] = json.loads(setting["changed"])
    if "data.validation" not in study.definition["set"] and "data.validation" not in study.description["keys"]:
        changed.pop("data.validation", None)
    return changed


def under_protocol(study: Study, changed: dict[str, Any]) -> dict[str, Published]:
    """Each method's published figures for the study's preset with these changes."""
    return _by_protocol().get((study.definition["preset"], json.dumps(changed, sort_keys=True)), {})


def published(study: Study, setting: Setting) -> Published | None:
    return under_protocol(study, changes(study, setting)).get(setting["method"])
