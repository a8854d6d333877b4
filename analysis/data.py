"""Studies as analysis sees them: one table of rows, and the comparisons that it allows."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from grlora.config.text import setting_text
from grlora.study.files import StudyFiles

KEEPS_IMAGES = " (keeps old images)"


def describe(value: Any) -> str:
    """A setting's value as a table shows it."""
    if isinstance(value, str | list | bool):
        return setting_text(value)
    if pd.isna(value):
        return "null"
    return f"{value:.0f}" if float(value).is_integer() else f"{value:.4g}"


def _as_stored(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, list) else value


@dataclass(frozen=True)
class Axis:
    """One key that a grid varies, over the rows that read it."""

    key: str
    variant: str
    rows: pd.DataFrame  # With the key's values as text, in `level`.
    others: list[str]  # The keys that vary beside it.
    default: str | None
    title: str  # The key, with the variant if others vary it too.


class Study:
    def __init__(self, files: StudyFiles, prefix: str = "") -> None:
        self.description, self.rows, self.curves = files.description, files.results.copy(), files.curves
        self.definition = self.description["definition"]
        self.name = f"{self.definition['name']} on {self.definition['preset']}"
        self.prefix = prefix  # Keeps the file names of several studies apart.
        self.is_adaptive = self.definition["search"] != "grid"
        keepers = self.rows[self.rows["keeps_images"]] if "keeps_images" in self.rows else self.rows[:0]
        self.image_keepers = list(dict.fromkeys(keepers.get("method", [])))
        if len(self.rows):
            self.rows["label"] = [self._label(row) for row in self.rows.to_dict("records")]

    def varied(self, variant: str) -> list[str]:
        return list(self.description["variants"][variant]["defaults"])

    def _label(self, row: dict[Any, Any]) -> str:
        unread = row["unread"].split(",")
        if row["stage"] == "grid":
            parts = [f"{key}={self.level(row, key)}" for key in self.varied(row["variant"]) if key not in unread]
        else:
            parts = [row["role"] if row["stage"] == "confirmation" else f"trial {row['trial']:.0f}"]
        variant = row["variant"]
        if (
            parts
            and row["stage"] == "grid"
            and self.definition["variants"].get(variant, {}).keys() <= {*self.varied(variant)}
        ):
            variant = ""  # The values say all that its name does.
        label = ", ".join(filter(None, [variant, *parts])) or row["method"]
        return label + KEEPS_IMAGES * (row["method"] in self.image_keepers and KEEPS_IMAGES not in label)

    def level(self, row: dict[Any, Any], key: str) -> str:
        """Listed values are shown in full, so that two of them never look alike."""
        value = row[key]
        if key == "method":
            return value + KEEPS_IMAGES * (value in self.image_keepers)
        return repr(value) if isinstance(value, float) and not self.is_adaptive and value % 1 > 0 else describe(value)

    @cached_property
    def runs(self) -> pd.DataFrame:
        """The rows, less those that repeat a run because they differ only in a value that it does not read."""
        if not len(self.rows):
            return self.rows
        return self.rows.drop_duplicates(["variant", "stage", "role", "setting", "seed"])

    @cached_property
    def compared(self) -> pd.DataFrame:
        """The runs whose test figures are reported: a grid's, or a search's confirmations."""
        runs = self.runs
        return runs[(runs["stage"] != "search") & (runs["role"] != "superseded")] if len(runs) else runs

    def settings(self) -> Iterator[pd.DataFrame]:
        """The compared runs of each setting, in the study's order."""
        if len(self.compared):
            yield from (runs for _, runs in self.compared.groupby(["variant", "label", "setting"], sort=False))

    def axes(self) -> Iterator[Axis]:
        if self.is_adaptive:
            return
        for variant, facts in self.description["variants"].items():
            rows = self.rows[self.rows["variant"] == variant]
            for key, default in facts["defaults"].items():
                read = reading(rows, key)
                read = read.assign(level=[self.level(row, key) for row in read.to_dict("records")])
                if read["level"].nunique() > 1:
                    others = [other for other in facts["defaults"] if other != key]
                    is_shared = sum(key in self.varied(name) for name in self.description["variants"]) > 1
                    title = f"{key} ({variant})" if is_shared else key
                    yield Axis(key, variant, read, others, self.level({key: _as_stored(default)}, key), title)


def load(studies: Sequence[StudyFiles]) -> list[Study]:
    if len(studies) == 1:
        return [Study(studies[0])]
    return [
        Study(files, f"{place}-{files.description['definition']['name']}-") for place, files in enumerate(studies, 1)
    ]


def finished(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows["status"] == "finished"]


def reading(rows: pd.DataFrame, key: str) -> pd.DataFrame:
    return rows.loc[[key not in unread.split(",") for unread in rows["unread"]]]


def column(rows: pd.DataFrame, name: str) -> pd.Series:
    """The known values of a metric among the finished rows."""
    return finished(rows)[name].dropna() if name in rows else pd.Series(dtype=float)


def unfinished_note(rows: pd.DataFrame) -> str:
    counts = rows.loc[rows["status"] != "finished", "status"].value_counts()
    return ", ".join(f"{count} {status}" for status, count in counts.items())
