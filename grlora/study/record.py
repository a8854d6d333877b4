"""A study's folder: its rows, and the tables that analysis reads."""

import io
import itertools
import json
import uuid
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import pandas as pd
import yaml

from grlora.config.files import Preset, load_preset
from grlora.config.former import CHANGED, former_defaults
from grlora.errors import InputError
from grlora.loop.result import curve_points, flat_metrics
from grlora.parts.loading import file_of
from grlora.plan import LOCATING, require_same, require_same_code, resolve
from grlora.plan.stored import own_parts
from grlora.runtime.versions import VERSION
from grlora.store.folder import Folder
from grlora.study.backup import read_description, read_rows, row_file, stored_form, write_backup
from grlora.study.definition import WORKERS
from grlora.study.files import CURVES, FORMAT, PLUGINS, RESULTS, STUDY, UNRECORDED
from grlora.study.predictions import Predictions
from grlora.study.rows import Row, RowMaker, grouped

# Changing these does not take a run off its paper's protocol.
INCIDENTAL = {"seed", "method", "eval.every", "train.compile", "train.precision"} | LOCATING - {"model.weights"}


def _parquet(table: pd.DataFrame) -> bytes:
    buffer = io.BytesIO()
    table.to_parquet(buffer, index=False)
    return buffer.getvalue()


def kept_preset(folder: Folder, name: str) -> Preset:
    """The preset as it was when the study in `folder` began, so that presets are free to improve."""
    description = read_description(folder) or {}
    is_kept = "preset_values" in description and description["definition"]["preset"] == name
    return Preset(**description["preset_values"]) if is_kept else load_preset(name)


def kept_defaults(folder: Folder) -> dict[str, Any]:
    """The defaults that the study in `folder` began with, where today's differ."""
    description = read_description(folder) or {"kept": {}}
    if "kept" in description:
        return dict(description["kept"])
    rows = sorted(read_rows(folder)[0], key=lambda row: len(row.values.keys() & {*CHANGED, "data.train_per_class"}))
    former = former_defaults(rows[0].settings) if rows else {}
    return {key: value for key, value in former.items() if key not in description["definition"]["set"]}


class Record:
    def __init__(self, folder: Folder, maker: RowMaker) -> None:
        self.folder, self.maker, self.definition = folder, maker, maker.definition
        self.rows: list[Row] = []
        self.predictions = Predictions(folder)
        self.owner, self.seconds, self.began_with = uuid.uuid4().hex, 0.0, VERSION
        self._described: dict[int, tuple[object, dict[str, Any]]] = {}
        self.is_concluded = False  # Whether there is nothing left to run or to search.
        self.restored: set[int] = set()  # The numbers of the rows that came from the backup.
        if stored := read_description(folder):
            self.owner, self.seconds = stored["id"], stored["seconds"]
            self.began_with = stored.get("began_with", UNRECORDED)
            require_same(self._procedure(stored["definition"]), self._procedure(self.definition.model_dump()), folder)
            self.rows, self.restored = read_rows(folder)
            for row in self.rows:
                row.catalogue = self.definition.catalogue
                if row.result:
                    require_same_code(row.version, row.inputs.get("code"), folder)
        else:
            folder.require_empty()

    @staticmethod
    def _procedure(definition: dict[str, Any]) -> dict[str, Any]:
        keys = ("search", "prune", "timed")
        options = {key: definition.get(key, {}) for key in ("search_options", "prune_options")}
        return (
            {key: definition[key] for key in keys}
            | options
            | {"disjoint_classes": definition["confirm"]["disjoint_classes"]}
        )

    def adopt(self, wanted: list[Row], stored: list[Row]) -> list[Row]:
        """Give each wanted row the state of its stored twin, or a new number. Returns stored rows with no twin."""
        twins = {
            (same[0].variant, same[0].run_without_code): same for same in grouped(stored, "variant", "run_without_code")
        }
        by_number = {row.number: row for row in self.rows}
        unused = (number for number in itertools.count(1) if number not in by_number)
        for row in wanted:
            if candidates := twins.get((row.variant, row.run_without_code)):
                old = candidates.pop(0)
                row.number, is_kept = old.number, old.status in ("finished", "pruned")  # Failed rows are tried again.
                # Format 1 has no digest of a projector that is named by its module.
                is_same = all(row.inputs[name] == digest for name, digest in old.inputs.items() if name != "code")
                if is_kept and not is_same:
                    require_same(old.identity, row.identity, self.folder)
                if is_same:  # Otherwise its plug-in has been mended, and it starts afresh.
                    row.result, row.log = old.result, old.log
                if is_kept:
                    row.status, row.version = old.status, old.version
            else:
                row.number = next(unused)
            by_number[row.number] = row
        self.rows = sorted(by_number.values(), key=lambda row: row.number)
        return [row for left in twins.values() for row in left]

    def extend(self, wanted: list[Row]) -> None:
        """Continue with `wanted`, which must include all that the folder has begun."""
        for lost in self.adopt(wanted, [row for row in self.rows if row.stage != "confirmation"]):
            nearest = min(wanted, key=lambda row: sum(row.identity.get(k) != v for k, v in lost.identity.items()))
            require_same(
                lost.identity | {"variant": lost.variant}, nearest.identity | {"variant": nearest.variant}, self.folder
            )
            raise InputError(f"{self.folder} holds {lost.label}, which this study lacks. Choose a new --output.")

    def save(self, rows: Iterable[Row]) -> None:
        for row in rows:
            (self.folder / "rows").write_json(row_file(row.number), stored_form(row), indent=None)

    @property
    def keys(self) -> list[str]:
        spaces = (*self.definition.spaces.values(), self.definition.retune)
        return list(dict.fromkeys(key for space in spaces for key in space))

    @cached_property
    def _default_setting(self) -> str | None:
        """The setting that the study would run if it varied nothing."""
        try:
            return self.maker.row("", self.maker.fixed_values(None), self.definition.seeds[0], "grid").setting
        except InputError:  # It need not be able to run.
            return None

    def write_description(self) -> dict[str, Any]:
        definition, maker = self.definition, self.maker
        variants = {}
        for name, space in definition.spaces.items():
            fixed, defaults = maker.fixed_values(name), maker.defaults(name)
            variants[name] = {"defaults": {key: defaults[key] for key in space | definition.retune if key not in fixed}}
        description = {"format": FORMAT, "id": self.owner, "seconds": self.seconds, "keys": self.keys}
        description |= {
            "default_setting": self._default_setting,
            "kept": maker.kept,
            "preset_values": vars(maker.preset),
        }
        description |= {"concluded": self.is_concluded, "began_with": self.began_with}
        description |= {"variants": variants, "definition": definition.model_dump()}
        self.folder.write_json(STUDY, description)
        return description

    def _resolved(self, preset: str | Preset, values: dict[str, Any]) -> dict[str, Any]:
        return resolve(preset, values, self.definition.catalogue).effective()

    def write_plugins(self) -> None:
        for name, source in self.definition.catalogue.sources.items():
            (self.folder / PLUGINS).write(name, source.encode())

    def _describe(self, row: Row) -> dict[str, Any]:
        """The columns that do not change as the row runs."""
        if self._described.get(row.number, (None,))[0] is not row:
            preset = self._resolved(self.maker.preset, self.maker.kept | {"method": row.config.method})
            changed = {k: v for k, v in row.config.effective().items() if k not in INCIDENTAL and preset.get(k) != v}
            searched = self.definition.spaces[row.variant] | self.definition.retune
            self._described[row.number] = (
                row,
                {
                    "row": row.number,
                    "variant": row.variant,
                    **{key: row.values.get(key, row.settings.get(key)) for key in self.keys},
                    "method": row.config.method,
                    "keeps_images": row.config.parts["method"].keeps_images,
                    "seed": row.seed,
                    "stage": row.stage,
                    "trial": row.trial,
                    "point": row.point,
                    "setting": row.setting,
                    "training": row.training,
                    "unread": ",".join(key for key in searched if key != WORKERS and key not in row.settings),
                    "changed": json.dumps(changed, sort_keys=True),
                },
            )
        return self._described[row.number][1]

    def results(self) -> pd.DataFrame:
        """Only a finished row has metrics, so that no mean can take in a pruned one."""
        lines = []
        for row in self.rows:
            line = self._describe(row) | {"role": row.role, "status": row.status, "error": row.error}
            if result := row.result:
                line |= {key: result[key] for key in ("tasks", "tasks_done", "routing")}
                line |= {key: result["environment"][key] for key in ("device", "workers")}
                line["precision"] = row.precision
                is_finished = row.status == "finished"
                line |= flat_metrics(result) if is_finished else {"val_reached": row.val_last}
            lines.append(line)
        table = pd.DataFrame(
            lines or None, columns=None if lines else ["row", "variant", *self.keys, "seed", "stage", "status"]
        )
        for key in self.keys:  # Parquet needs one type in a column.
            if table[key].dtype == object and any(isinstance(value, list) for value in table[key]):
                table[key] = [None if value is None else json.dumps(value) for value in table[key]]
        return table.assign(**{name: float("nan") for name in ("val_last", "test_last") if name not in table})

    def write_tables(self) -> None:
        points = [(row.number, *point) for row in self.rows if row.result for point in curve_points(row.result)]
        self.folder.write(CURVES, _parquet(pd.DataFrame(points, columns=["row", "task", "name", "index", "value"])))
        self.predictions.write(self.rows)
        self.folder.write(RESULTS, _parquet(self.results()))
        write_backup(self.folder, self.write_description(), self.rows)

    def write_best(self, best: list[Row], score: float) -> None:
        definition = self.definition
        chosen = (
            self.maker.kept | definition.set | {key: value for key, value in best[0].values.items() if key != WORKERS}
        )
        today = self._resolved(definition.preset, chosen)  # The preset may have changed since the study began.
        chosen |= {
            key: None for key, value in self._resolved(self.maker.preset, chosen).items() if today.get(key) != value
        }
        reported = self.maker.config(best[0].values, best[0].seed, "confirmation" if definition.is_tuned else "grid")
        settings = {key: value for key, value in reported.effective().items() if key in chosen}
        settings |= {
            key: f"{self.folder / PLUGINS}/{name}" for key, name in own_parts(settings).items() if file_of(name)
        }
        content = {"preset": definition.preset, "set": settings}
        header = (
            f"# The best setting by validation accuracy: {score:.2f} over {len(best)} seed(s).\n"
            "# Run it with: grlora train best.yaml\n"
        )
        self.folder.write("best.yaml", (header + yaml.safe_dump(content, sort_keys=False, allow_unicode=True)).encode())
