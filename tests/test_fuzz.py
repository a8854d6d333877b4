"""Mangled study files, settings and label files give a result or a message, quickly and in little memory."""

import random
import resource
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest
from helpers import ROOT, write_files

from grlora.config.files import parse_assignments, parse_axes
from grlora.data.sources import read_path
from grlora.errors import InputError
from grlora.plan import single_config
from grlora.plan.catalogue import builtin_settings
from grlora.study.definition import load_definition

BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
MERGES = "m0: &m0 {a: 1}\n" + "".join(f"m{n + 1}: &m{n + 1} {{<<: [*m{n}, *m{n}, *m{n}]}}\n" for n in range(30))
HUGE = {
    "nested anchors": BOMB,
    "merged anchors": MERGES,
    "a long text many times": f"a: &a {'x' * 500_000}\nb: [{'*a, ' * 10_000}]",
    "itself": "set: &a {a: *a}",
    "brackets": "[" * 100_000,
}
PIECES = [
    *"[]{}:,;\t\n\r\"'#&*!|>%@`-?=. \\/~\0",
    "null",
    "true",
    "no",
    "010",
    "1e999",
    ".nan",
    "-1",
    "0",
    "9" * 400,
    "9" * 5000,
]
PIECES += [
    "!!bool ",
    "!!int ",
    "!!float ",
    "!!binary ",
    "!!set ",
    "!!timestamp ",
    "!!python/object ",
    "<<: ",
    "&a ",
    "*a",
    "[[1]]",
    "{a: 1}",
]
PIECES += [
    "2020-13-45",
    "é",
    "鳥",
    "\ufeff",
    "path",
    "label",
    "split",
    "../",
    "x" * 300,
    "a.png",
    "when",
    "tuned",
    "workers",
    "seed",
    "~nobody",
]
VALUES = ["1", "0.5", "[0.9, 0.9]", "[[a, b], [c]]", "gpm", "irgp", "true", "{low: 1, high: 9}", "mlp", "a:b", "x.py:Y"]
TABLES = {
    "list.csv": "path,label,split\na.png,cat,train\nb.png,dog,train\nc.png,cat,test\n",
    "train.txt": "a.png, 0, 0\nb.png, 1, 0\nc.png 1\n",
    "metadata.jsonl": '{"file_name": "a.png", "label": 0}\n{"file_name": "b.png", "label": "dog"}\n',
}


def mangled(text, draw):
    for _ in range(draw.choice([0, 1, 1, 2, 5])):
        start = draw.randrange(len(text) + 1)
        stop = start + draw.choice([0, 0, 1, 3, 12])
        text = text[:start] + draw.choice([*PIECES, "", text[start:stop] * 2]) + text[stop:]
    return text


def read_study_file(folder, draw):
    text = draw.choice(sorted(ROOT.glob("search_spaces/*.yaml"))).read_text()
    Path(folder, "mine.yaml").write_text(mangled(text, draw))
    load_definition(f"{folder}/mine.yaml", draw.choice([{}, {"trials": 2}]), {}, {})


def read_arguments(folder, draw):
    assignment = f"{draw.choice(list(builtin_settings()))}={mangled(draw.choice(VALUES), draw)}"
    if draw.random() < 0.5:
        single_config("quick", parse_assignments([draw.choice([assignment, mangled(assignment, draw)])]))
    else:
        load_definition("rank_sweep", {}, {}, parse_axes([assignment]))


def read_label_file(folder, draw):
    with tempfile.TemporaryDirectory(dir=folder) as root:
        name = draw.choice(list(TABLES))
        file = write_files(root, ["a.png", "b.png", "c.png"]) / name
        file.write_bytes(mangled(TABLES[name], draw).encode(draw.choice(["utf-8"] * 9 + ["utf-16"])))
        read_path(draw.choice([file, file.parent]))


def fuzz(folder, rounds):
    """Runs in a process of its own, which may take only half a GiB more than it has after its imports."""
    single_config("quick", {})
    limit = psutil.Process().memory_info().data + 2**29
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    outcomes = Counter()
    for reader in (read_study_file, read_arguments, read_label_file):
        for seed in range(rounds):
            start = time.process_time()
            try:
                reader(folder, random.Random(seed))
                outcomes[reader.__name__, "read"] += 1
            except InputError:
                outcomes[reader.__name__, "refused"] += 1
            except BaseException as error:
                error.add_note(f"In {reader.__name__} with seed {seed}.")
                raise
            assert time.process_time() - start < 5, (reader, seed)
    assert len(outcomes) == 6 and min(outcomes.values()) > rounds // 40, outcomes


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on memory")
def test_no_mangled_input_gives_a_traceback(command, workplace):
    assert command(__file__, workplace, 600).stderr == ""


@pytest.mark.parametrize("name", HUGE)
def test_a_small_file_that_stands_for_a_huge_one_is_refused(name, grlora):
    Path("mine.yaml").write_text(HUGE[name])
    status, _, errors = grlora("study", "mine.yaml")
    assert status == 2 and "past the limit" in errors


if __name__ == "__main__":
    fuzz(sys.argv[1], int(sys.argv[2]))
