"""Studies as analysis sees them: rows, grouped into settings, on one or more streams."""

import json
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import pandas as pd

from grlora.config.stream import STREAM_KEYS
from grlora.errors import InputError
from grlora.store.folder import Folder
from grlora.study.files import ReportOptions, StudyFiles
from grlora_analysis.stats import Spread, spread
from grlora_analysis.streams import Stream, known_settings, stored_preset, stream_names, stream_of
from grlora_analysis.words import describe

KEEPS_IMAGES = " (keeps old images)"

# A line of results.parquet. `Study` adds `values`, `stream`, `label` and `full_label`.
Run = dict[str, Any]
Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def finished(runs: Iterable[Run]) -> list[Run]:
    return [run for run in runs if run["status"] == "finished"]


def reads(run: Run, key: str) -> bool:
    return key not in run["unread"].split(",")


def measured(runs: Iterable[Run], metric: str) -> Spread:
    """A metric over the finished runs that know it."""
    return spread([run[metric] for run in finished(runs) if run.get(metric) is not None])


def unfinished_note(runs: Iterable[Run]) -> str:
    counts = Counter(run["status"] for run in runs if run["status"] != "finished")
    return ", ".join(f"{count} {status}" for status, count in counts.items())


@dataclass(eq=False)
class Setting:
    """The runs of one setting, one for each seed."""

    runs: list[Run]

    def __getitem__(self, name: str) -> Any:
        """A column that the seeds share."""
        return self.runs[0].get(name)

    @cached_property
    def done(self) -> list[Run]:
        return finished(self.runs)

    def spread(self, metric: str) -> Spread:
        return measured(self.done, metric)


def settings_of(runs: Iterable[Run]) -> list[Setting]:
    """Runs that repeat another, because they differ only in a value that it does not read, are left out."""
    groups = grouped(runs, lambda run: (run["stream"], run["label"], run["setting"]))
    return [Setting([same[0] for same in grouped(each, lambda run: run["seed"]).values()]) for each in groups.values()]


@dataclass(frozen=True, eq=False)
class Axis:
    """One key that a grid varies, on one stream."""

    key: str
    variant: str
    stream: Stream
    levels: dict[str, list[Run]]  # The runs that read it, by its value as text.
    others: list[str]  # The keys that vary beside it.
    default: str | None
    title: str  # The key, with the variant if others vary it too.


class Study:
    def __init__(
        self, files: StudyFiles, prefix: str = "", options: ReportOptions | None = None, images: Folder | None = None
    ) -> None:
        """`prefix` keeps the file names of several studies apart. `images` is the folder to read pictures through."""
        self.files, self.prefix, self.options, self.images = files, prefix, options or ReportOptions(), images
        self.description, self.curves = files.description, files.curves
        self.definition = self.description["definition"]
        self.name = f"{self.definition['name']} on {self.definition['preset']}"
        self.is_adaptive = self.definition["search"] != "grid"
        self.retuned = list(self.definition.get("retune") or {})
        self.preset = stored_preset(self.description)
        names, cells = list(files.results.columns), files.results.to_numpy(object, copy=True)
        cells[pd.isna(cells)] = None
        self.rows: list[Run] = [dict(zip(names, line, strict=True)) for line in cells.tolist()]
        self.image_keepers = list(dict.fromkeys(run["method"] for run in self.rows if run.get("keeps_images")))
        for runs in grouped(self.rows, lambda run: (run["variant"], run["setting"])).values():
            values = self._values(runs[0])
            stream = stream_of(self.description, values, max(run.get("tasks") or 0 for run in runs))
            for run in runs:
                run |= {"values": values, "stream": stream}
                run |= {"label": self.label(run, STREAM_KEYS), "full_label": self.label(run)}
        # The runs whose test figures are reported.
        self.reported = [
            run
            for run in self.rows
            if run["stage"] != "search" and (run["role"] == "best" if self.retuned else run["role"] != "superseded")
        ]
        self.settings = settings_of(self.reported)
        self.streams = stream_names(run["stream"] for run in self.reported)

    def _values(self, run: Run) -> dict[str, Any]:
        own = {key: run[key] for key in self.description["keys"] if reads(run, key)}
        if run["stage"] == "search":
            own |= (self.definition.get("tune_on") or {}).get("set") or {}
        return known_settings(self.description, self.preset, run["method"], own | json.loads(run["changed"]))

    def varied(self, variant: str) -> list[str]:
        """The keys that a variant's grid or search varies. Retuned ones are not among them."""
        return [key for key in self.description["variants"][variant]["defaults"] if key not in self.retuned]

    def default(self, variant: str, key: str) -> Any:
        """The value that a varied or retuned key has if it is left alone, as its column would hold it."""
        value = self.description["variants"][variant]["defaults"].get(key)
        return json.dumps(value) if isinstance(value, list) else value

    def label(self, run: Run, left_out: Sequence[str] = (), has_variant: bool = True) -> str:
        variant, keys = run["variant"], self.varied(run["variant"])
        if self.is_adaptive:
            parts = [run["role"] if run["stage"] == "confirmation" else f"trial {run['trial']:.0f}"]
        else:
            shown = [key for key in keys if reads(run, key) and key not in left_out]
            parts = [self.level(key, run[key]) if key == "method" else self.assignment(key, run) for key in shown]
            own = self.definition["variants"].get(variant, {}).keys()
            if not has_variant or (own and own <= {*keys, *left_out}):
                variant = ""  # The values say all that its name does.
        label = ", ".join(filter(None, [variant, *parts])) or run["method"]
        return label + KEEPS_IMAGES * (run["method"] in self.image_keepers and KEEPS_IMAGES not in label)

    def level(self, key: str, value: Any) -> str:
        """Listed values are shown in full, so that two of them never look alike."""
        if key == "method":
            return str(value) + KEEPS_IMAGES * (value in self.image_keepers)
        return repr(value) if isinstance(value, float) and not self.is_adaptive and value % 1 > 0 else describe(value)

    def assignment(self, key: str, run: Run) -> str:
        return f"{key}={self.level(key, run[key])}"

    def data_cell(self, stream: Stream) -> str:
        """What a table's column "Data" holds. It is empty, and so dropped, if there is only one stream."""
        return self.streams[stream] if len(self.streams) > 1 else ""

    @cached_property
    def by_stream(self) -> dict[Stream, list[Setting]]:
        return grouped(self.settings, lambda setting: setting["stream"])

    @cached_property
    def done_by_stream(self) -> dict[Stream, list[Setting]]:
        """The settings with a finished run."""
        return grouped((setting for setting in self.settings if setting.done), lambda setting: setting["stream"])

    @cached_property
    def searched(self) -> list[Run]:
        """The runs of a search or a retuning. Only their validation figures may be used."""
        return [run for run in self.rows if run["stage"] == "search"]

    @cached_property
    def _tuning_scores(self) -> dict[str, float]:
        """The best validation accuracy that retuning found at each point."""
        return {
            point: max(_standing(each) for each in settings_of(runs))[1]
            for point, runs in grouped(finished(self.searched), lambda run: run["point"]).items()
        }

    def best(self, settings: Sequence[Setting]) -> Setting | None:
        """The best by validation. A retuned point counts by its tuning runs, and a search lists its best first."""
        done = [setting for setting in settings if setting.done]
        if self.retuned:
            return max(done, key=lambda setting: self._tuning_scores.get(setting["point"], 0), default=None)
        if self.is_adaptive:
            tried = grouped(settings_of(finished(self.searched)), lambda setting: setting["variant"])
            bests = [setting for setting in done if setting["role"] == "best"]
            return max(bests, key=lambda s: max(map(_standing, tried.get(s["variant"], [])), default=()), default=None)
        return max((setting for setting in done if setting.spread("val_last").n), key=_standing, default=None)

    def axis_title(self, key: str, variant: str) -> str:
        """A variant that only names the data needs no mention, since the stream's name says as much."""

        def is_data(name: str) -> bool:
            own = self.definition["variants"].get(name, {}).keys()
            return own <= {*STREAM_KEYS} - {*self.varied(name)}

        is_shared = sum(key in self.varied(name) for name in self.description["variants"]) > 1
        return f"{key} ({variant})" if is_shared and not is_data(variant) else key

    @cached_property
    def axes(self) -> list[Axis]:
        """Those with a finished run. A key of the stream has none, because its values do not compare."""
        return [] if self.is_adaptive else [axis for axis in self._axes() if any(map(finished, axis.levels.values()))]

    def _axes(self) -> Iterator[Axis]:
        for (variant, stream), runs in grouped(self.reported, lambda run: (run["variant"], run["stream"])).items():
            keys = [key for key in self.varied(variant) if key not in STREAM_KEYS]
            for key in keys:
                levels = self.by_level(key, runs)
                if len(levels) > 1:
                    others, default = [k for k in keys if k != key], self.level(key, self.default(variant, key))
                    yield Axis(key, variant, stream, levels, others, default, self.axis_title(key, variant))

    def by_level(self, key: str, runs: Iterable[Run]) -> dict[str, list[Run]]:
        return grouped((run for run in runs if reads(run, key)), lambda run: self.level(key, run[key]))


def _standing(setting: Setting) -> tuple[int, float]:
    """Settings that finished on more seeds come first, and a tie is a tie."""
    return len(setting.done), round(setting.spread("val_last").mean, 9)


def load(studies: Sequence[StudyFiles], options: ReportOptions | None = None) -> list[Study]:
    options = options or ReportOptions()
    if options.row is not None and len(studies) > 1:
        raise InputError("--row names a row of one study. Report on that study alone.")
    return [
        Study(files, f"{place}-{files.description['definition']['name']}-" * (len(studies) > 1), options, folder)
        for place, (files, folder) in enumerate(zip(studies, options.images or [None] * len(studies), strict=True), 1)
    ]
