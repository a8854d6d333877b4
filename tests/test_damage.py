"""A finished study survives the loss of any of its files, and never deletes a user's."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from helpers import VIT, tiny
from services import all_runs, mlflow_runs

from grlora import load
from grlora.data.stream import build_stream
from grlora.errors import InputError
from grlora.store.folder import Folder
from grlora.testing import CPU, train

SMALL = VIT | {"data.classes": 4, "data.tasks": 2, "data.validation": 0.3, "train.epochs": 1}
GRID = {"set": SMALL, "space": {"lora.rank": [1, 2]}}
SEARCH = {"set": SMALL, "space": {"train.lr": {"low": 0.001, "high": 0.01}}, "search": "random", "trials": 2}
SEARCH["confirm"] = {"top": 1, "seeds": [1]}
DAMAGES = {
    "deleted": lambda file: file.unlink(),
    "truncated": lambda file: file.write_bytes(file.read_bytes()[: file.stat().st_size // 2]),
    "zeroed": lambda file: file.write_bytes(bytes(file.stat().st_size)),
    "zeroed at its end": lambda file: file.write_bytes(file.read_bytes()[:-64].ljust(file.stat().st_size, b"\0")),
}
KINDS = ["study.json", "backup.json.gz", ".written.json", "results.parquet", "curves.parquet", "best.yaml"]
KINDS += ["report.html", "tables/results.csv", "rows/00001.json", "rows/{row:05d}.json"]
KINDS += ["model/model.json", "model/task-001.safetensors", "model/head.safetensors"]
KINDS += [
    f"trials/{{training}}/{name}"
    for name in ("checkpoints/task-001.*n", "checkpoints/task-002.*s", "heads/*n", "heads/*s")
]
IMAGES = [image for task in build_stream(tiny(), CPU) for image in task.test.store.fetch()[:4]]


def outcome():
    table = pd.read_parquet("out/results.parquet").filter(regex="^(?!seconds_|latency_ms|peak_memory)")
    texts = [Path("out", name).read_text() for name in ("best.yaml", "tables/results.csv")]
    return table.to_json(), texts, load("out").predict(IMAGES)


def winner(rows):
    return (
        (rows.query("role == 'best'") if rows["role"].any() else rows).sort_values("val_last", ascending=False).iloc[0]
    )


def damage_each_kind(study, content, damage):
    best = winner(study(content))
    before, runs = outcome(), len(all_runs())
    for kind in KINDS:
        (file,) = Path("out").glob(kind.format(**best))
        DAMAGES[damage](file)
        study(content)
        assert outcome() == before and len(all_runs()) == runs, kind
        assert any(file.read_bytes()[-64:]) and len(study.jobs) == kind.startswith("trials"), kind


def test_a_grid_ends_the_same_after_each_kind_of_file_is_truncated(study):
    damage_each_kind(study, GRID, "truncated")


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_search_ends_the_same_after_each_kind_of_file_is_damaged(damage, study):
    damage_each_kind(study, SEARCH, damage)


def test_a_good_model_stays_until_another_is_ready_and_a_lost_one_is_trained_again(study, monkeypatch):
    best = winner(study(GRID))
    before = outcome()
    DAMAGES["zeroed"](Path("out/trials", best["training"], "checkpoints/task-002.safetensors"))
    study(GRID, status=130, limit=0)
    assert load("out").predict(IMAGES) == before[2]
    for folder in ("trials", "model"):
        shutil.rmtree(f"out/{folder}")
    study(GRID)
    assert outcome() == before


def test_a_row_that_is_lost_with_the_backup_keeps_its_number(study):
    study(GRID)
    before = outcome()
    for name in ("backup.json.gz", "rows/00001.json"):
        DAMAGES["zeroed"](Path("out", name))
    study(GRID)
    assert outcome() == before


def test_a_failed_write_leaves_the_earlier_model(tmp_path, monkeypatch):
    train(tiny(), tmp_path)
    expected, write = load(tmp_path).predict(IMAGES), Folder.write
    monkeypatch.setattr(Folder, "write", lambda at, name, data: write(at, name, data[:-9] if "002" in name else data))
    with pytest.raises(OSError, match="does not read back"):
        train(tiny(), tmp_path)
    assert load(tmp_path).predict(IMAGES) == expected and len(list((tmp_path / "model").iterdir())) == 5


def test_damage_is_named_by_commands_that_cannot_mend_it(study, grlora):
    study(GRID)
    DAMAGES["zeroed at its end"](Path("out/model/task-002.safetensors"))
    with pytest.raises(InputError, match=r"task-002\.safetensors is missing or damaged"):
        load("out")
    for name in ("curves.parquet", "results.parquet", "study.json"):
        DAMAGES["truncated"](Path("out", name))
        status, _, errors = grlora("report", "out")
        assert status == 2 and name in errors


def test_a_users_files_stay_and_are_not_published(study):
    rows = study(GRID)
    own = ["tables/mine.tex", "figures/drafts/one.png", "model/notes.txt", "rows/todo.txt", ".draft.partial"]
    own += [f"trials/{name}/checkpoints/note.json" for name in rows["training"]]
    for name in own:
        Path("out", name).parent.mkdir(exist_ok=True)
        Path("out", name).write_text("mine")
    written = json.loads(Path("out/.written.json").read_text())
    for name in ("outdated", "edited"):
        written[f"tables/{name}.md"] = written["tables/results.md"]
        Path(f"out/tables/{name}.md").write_text(Path("out/tables/results.md").read_text() + "!" * (name == "edited"))
    Path("out/.written.json").write_text(json.dumps(written))
    study(GRID | {"space": {"lora.rank": [1, 2, 8]}, "keep_gb": 0})
    assert all(Path("out", name).read_text() == "mine" for name in own)
    assert Path("out/tables/edited.md").exists() and not Path("out/tables/outdated.md").exists()
    client, parent, _ = mlflow_runs()
    published = Path(client.download_artifacts(parent.info.run_id, "")).rglob("*")
    assert not {file.name for file in published} & {"mine.tex", "one.png", "notes.txt"}
