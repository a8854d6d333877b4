"""Studies as analysis reads them, with made-up results whose truth is known."""

import itertools
import json
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest

from grlora.config.files import Preset, load_preset
from grlora.study.files import StudyFiles
from grlora_analysis.efficiency import COSTS

PRESET = Preset({"data.source": "digits", "data.tasks": 5}, {}, {})
RATES = [0.001, 0.002, 0.004, 0.008, 0.016]


def grid(**axes):
    """Keyword arguments name keys with `__` for the dot."""
    keys = [key.replace("__", ".") for key in axes]
    return [dict(zip(keys, values, strict=True)) for values in itertools.product(*axes.values())]


def made_up(space, accuracy, seeds=range(5), defaults=None, variant="", **definition):
    """A study whose accuracies are `accuracy(values, seed)`. Its defaults are the first setting's, unless given."""
    defaults, lines = defaults or space[0], []
    is_grid, fixed = definition.get("search", "grid") == "grid", definition.get("set", {})
    for number, (seed, values) in enumerate(itertools.product(seeds, space)):
        changed = fixed | {key: value for key, value in values.items() if value != defaults[key] and key != "method"}
        line = {"row": number, "variant": variant, "method": "gr-lora", **values, "seed": seed, "trial": number}
        line |= {"stage": "grid" if is_grid else "search", "role": None, "status": "finished", "error": None}
        line |= {"setting": str(values), "unread": "", "changed": json.dumps(changed), "device": "cpu"}
        line |= {metric: float(unit) for metric, unit in COSTS.values()} | {
            "seconds_total": 9.0,
            "seconds_evaluate": 1.0,
        }
        lines.append(line | dict.fromkeys(["val_last", "test_last", "test_average"], accuracy(values, seed)))
    names = [("val_accuracy", 0), ("test_accuracy", 0), ("task_accuracy", 1)]
    curves = pd.DataFrame(
        [(line["row"], 1, *name, line["val_last"]) for line in lines for name in names],
        columns=["row", "task", "name", "index", "value"],
    )
    plain = {"name": "made up", "question": variant, "preset": "quick", "search": "grid", "set": {}, "prune": False}
    plain |= {"variants": {variant: {"fixed": [1]}} if variant else {}, "timed": False, "seeds": list(seeds)}
    preset = load_preset(definition["preset"]) if "preset" in definition else PRESET
    description = {"definition": plain | definition, "keys": list(space[0]), "preset_values": vars(preset)}
    description |= {"variants": {variant: {"defaults": defaults}}, "default_setting": str(defaults)}
    return StudyFiles(description, pd.DataFrame(lines), curves)


def retuned(best_rates, accuracy, has_default=True, **definition):
    """A sweep over the ranks in `best_rates`, with each of RATES tried on seed 0, and seeds 1 to 3 reported."""
    defaults = {"lora.rank": 10, "train.lr": 0.002}
    files = made_up(grid(lora__rank=list(best_rates), train__lr=RATES), accuracy, range(4), defaults, **definition)
    rows = files.results.assign(point=files.results["lora.rank"].astype(str))
    fresh = rows[rows["seed"] > 0].assign(stage="confirmation", val_last=np.nan)
    parts = [
        rows[rows["seed"] == 0].assign(stage="search", test_last=-1.0),  # Its test figures must never be used.
        fresh[fresh["train.lr"] == fresh["lora.rank"].map(best_rates)].assign(role="best"),
        fresh[(fresh["train.lr"] == 0.002) & has_default].assign(role="default"),
        fresh[fresh["train.lr"] == RATES[0]].assign(role="superseded", test_last=-1.0),
    ]
    files.description["definition"]["retune"] = {"train.lr": {"low": RATES[0], "high": RATES[-1], "log": True}}
    return files._replace(results=pd.concat(parts, ignore_index=True))


def with_predictions(files, is_correct, sizes=(40, 40)):
    """Two classes in each task. `is_correct(row, images)` marks the right answers, and the rest name the next class."""
    tasks = np.repeat(np.arange(len(sizes)), sizes)
    images, parts = np.arange(len(tasks)), []
    labels = 2 * tasks + images % 2
    for row in files.results.to_dict("records"):
        correct = is_correct(row, images)
        predicted = np.where(correct, labels, (labels + 1) % (2 * len(sizes)))
        columns = {"row": row["row"], "image": images.astype(np.uint64) + 2**63, "source": [f"{i}.png" for i in images]}
        columns |= {"task": tasks + 1, "label": [f"c{each}" for each in labels], "correct": correct}
        columns |= {"predicted": [f"c{each}" for each in predicted], "predicted_task": predicted // 2 + 1}
        part = pd.DataFrame(columns | {"module": predicted // 2 + 1, "confidence": (images + 1) / len(images)})
        parts.append(part.sample(frac=1, random_state=row["row"]))
    names = dict.fromkeys(["source", "label", "predicted"], "category")
    return files._replace(predictions=pd.concat(parts, ignore_index=True).astype(names))


def cells(table, name):
    return [row[table.full_header.index(name)] for row in table.rows]


def named(section, name):
    return next(table for table in section.tables if table.name == name)


def assert_compiles(folder):
    """Every LaTeX table in the folder, with booktabs alone. Call it last, since it skips without pdflatex."""
    if not shutil.which("pdflatex"):
        pytest.skip("The rest passed, but compiling needs pdflatex and booktabs.")
    tables = "\n\n".join(f"\\input{{tables/{file.name}}}" for file in (folder / "tables").glob("*.tex"))
    (folder / "paper.tex").write_text(
        f"\\documentclass{{article}}\\usepackage{{booktabs}}\\begin{{document}}\n{tables}\n\\end{{document}}"
    )
    command = ["pdflatex", "-halt-on-error", "paper.tex"]
    done = subprocess.run(
        command, cwd=folder, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL
    )
    assert tables and done.returncode == 0, done.stdout[-2000:]
