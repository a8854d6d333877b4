"""Commands that start no Ray, and input that is refused before it would start."""

import csv
import io
import json
from pathlib import Path

import pytest
from helpers import VIT, options, write_classes

from grlora.cluster.allocation import Allocation, Placement, allocate
from grlora.config.files import load_preset, yaml_files
from grlora.errors import InputError, redact
from grlora.plan import resolve
from grlora.store.folder import Folder
from grlora.store.lease import leased
from grlora.testing import DIGITS, result_of
from grlora.tracking import MlflowClient, tracking_uri

SMALL = options(DIGITS | {"method": "irgp"})


def test_help_imports_no_torch_and_the_loop_no_ray_or_mlflow(command):
    heavy = "import sys; print(sorted({'torch', 'ray', 'mlflow'} & sys.modules.keys()))"
    assert command("-c", f"import grlora.cli; {heavy}").stdout == "[]\n"
    assert command("-c", f"import grlora.loop; from grlora import load; {heavy}").stdout == "['torch']\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --set lora.rnak=5", "Did you mean 'lora.rank'"),
        ("train --set rank=5", "Did you mean 'lora.rank'"),
        ("train --set lora.rank=0", "lora.rank=0"),
        ("train --set lora.rank=true", "not be true or false"),
        ("train --set lora.rank=500", "width, 192"),
        ("train --set lora.rank", "has no value"),
        ("train --set train.lr=.nan", "finite"),
        ("train --set data.tasks=11", "10 classes cannot fill data.tasks=11"),
        ("train --set method=grlora", "Did you mean 'gr-lora'"),
        ("train --preset cifar10", "Did you mean 'cifar100'"),
        ("train --set model.name=vit_tiny_patch16", "Unknown backbone"),
        ("train --set model.name=resnet50", "resnet50 cannot be adapted"),
        ("train --set model.name=swin_tiny_patch4_window7_224", "swin_tiny_patch4_window7_224 cannot be adapted"),
        ("train --set model.image_size=50", "patch size, 16"),
        ("train --set model.weights=absent.safetensors", "is not a file"),
        ("train --set projector.epsilon=[0.9,0.9]", "2 values for 12 layers"),
        ("train --set projector.zeta=0.5", "read with projector.kind=irgp"),
        ("train --set method=gpm --set lora.rank=5", "method=gr-lora or e-gr-lora"),
        ("train --set gms.weight=0 --set gms.tau=1", "read with gms.weight=1"),
        ("train --set method=irgp-exp --set projector.zeta=0.5", "projector.relax_by=zeta"),
        ("train --preset imagenet-r", "github.com/hendrycks/imagenet-r"),
        ("train --preset grocery", "git clone https://github.com/marcusklasson/GroceryStoreDataset"),
        ("train --set align.samples=10000000", "limit of 4 GiB"),
        ("study suppression_sweep --space align.samples=256,9000000", "limit of 4 GiB"),
        ("train --set method=gpm --set model.name=alexnet --set model.image_size=2048", "limit for a small net"),
        ("train --set method=owm --set model.image_size=500", "Lower model.image_size"),
        ("train --preset pmnist --set data.tasks=9999999", "less than or equal to 1000"),
        ("train --set train.epochs=1:30", "valid integer"),
        ("train --threads 999", "999 CPU"),
        ("data absent", "There is nothing at"),
        ("data . --set lora.rank=5", "does not change how files are read"),
        ("train --gpus-per-worker 1", "0 GPUs"),
        ("study rank_swep", "Did you mean 'rank_sweep'"),
        ("study rank_sweep --set method=gpm", "lora.rank would have no effect"),
        ("study rank_sweep --space projector.zeta=0.5,0.9", "projector.zeta would have no effect"),
        ("study ablation --trials 5", "no effect on a grid"),
        ("study rank_sweep --seeds 1,x", "seeds"),
        ("study ablation --set method=gr-lora", "defines the variant"),
        ("study joint_search --set eval.every=0", "Pruning needs evaluations"),
        ("report .", "has no results.parquet"),
        ("predict absent mlflow.db", "model.json is missing"),
    ],
)
def test_bad_input_exits_with_status_2_and_names_the_cause(arguments, message, grlora, monkeypatch):
    monkeypatch.setattr("grlora.cluster.allocation.usable_gpus", lambda: 0)
    status, _, errors = grlora(*arguments.split())
    assert status == 2 and message in errors and "Traceback" not in errors
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seeds: [1]\nseeds: [2]", "line 2: 'seeds' is given twice"),
        ("space:\n  lora.rank:\n", "line 2: 'lora.rank' has no value"),
        ("spaec: {lora.rank: [1]}", "Did you mean 'space'"),
        ("lora.rank: 5", "Put it under 'set' or 'space'"),
        ("space: {lora.rank: []}", "must list"),
        ("space: {lora.rank: {low: 1, high: 9}}", "a grid cannot cover"),
        ("space: {train.lr: {low: 1, high: 0.1}}\nsearch: tpe\ntrials: 2", "low < high"),
        ("space: {lora.rank: [1]}\nsearch: tpe", "needs a budget"),
        ("set: {lora.rank: 1}\nspace: {lora.rank: [2]}", "both set and varied"),
        ("search: GPSamper\ntrials: 2", "Did you mean 'GPSampler'"),
        ("search: gird", "must be grid"),
        ("search: gp\ntrials: 2\nsearch_options: {speed: 9}", "unexpected keyword argument 'speed'"),
        ("prune: percentile", "missing 1 required"),
        ("prune: true\nprune_options: {a: 1}", "need an Optuna pruner's name"),
        ("space: {lora.rank: [1, 2", "mine.yaml"),
        ("", "must hold keys"),
        (f"space: {{lora.rank: {list(range(1, 150))}, train.epochs: {list(range(1, 100))}}}", "limit is 10,000"),
    ],
)
def test_a_bad_study_file_is_refused_with_its_cause(text, message, grlora):
    Path("mine.yaml").write_text(text)
    status, _, errors = grlora("study", "mine.yaml")
    assert status == 2 and message in errors


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_dry_run_of_a_windows_file_lists_trials_and_estimates(encoding, grlora):
    lines = ["set: {method: irgp}  # ζ", "space:", "  train: {lr: [1e-3, 0.001, 5e-2]}", "seeds: [1, 2]"]
    Path("mine.yaml").write_bytes("\r\n".join(lines).encode(encoding))
    status, output, _ = grlora("study", "mine.yaml", "--dry-run")
    assert status == 0 and "train.lr=0.001 seed=2" in output and "4 rows; 4 trainings" in output
    assert "MB of checkpoints" in output and not Path("runs").exists()


@pytest.mark.parametrize("settings", [VIT, DIGITS | {"model.name": "mlp"}], ids=["vit", "small-net"])
def test_a_dry_run_estimates_every_method(settings, grlora):
    status, output, _ = grlora("study", "compare_methods", *options(settings), "--dry-run")
    assert status == 0 and "method=joint" in output and "MB of checkpoints" in output


@pytest.mark.parametrize("preset", yaml_files("grlora.presets"))
def test_a_presets_own_values_are_valid(preset):
    assert resolve(preset, {}).data.source == load_preset(preset).settings["data.source"]


def test_later_sources_win():
    assert resolve("quick", {"projector.kind": "irgp"}).projector.epsilon == 0.95
    assert [resolve("mixture", {"method": name}).projector.epsilon for name in ("gpm", "irgp")] == [0.955, 0.96]
    assert resolve("mixture", {"method": "gpm", "projector": {"epsilon": "9e-1"}}).projector.epsilon == 0.9


def test_train_writes_its_result_and_one_mlflow_run_however_often_it_is_run(grlora):
    for _ in range(2):
        status, output, errors = grlora("train", *SMALL, "--output", "run")
        assert (status, errors) == (0, "") and "[3/3] test accuracy" in output and "\x1b" not in output
    client, result = MlflowClient(tracking_uri()), result_of("run")
    (run,) = client.search_runs([client.get_experiment_by_name("grlora").experiment_id])
    assert run.info.status == "FINISHED" and run.data.params["projector.zeta"] == "0.9"
    assert [point.value for point in client.get_metric_history(run.info.run_id, "accuracy/test")] == result["curves"][
        "accuracy"
    ]
    assert run.data.metrics["relaxed by layer/02"] == result["training"][-1]["layers"]["relaxed"][1]
    assert json.loads(run.data.tags["class_order"]) == result["class_order"]


def test_other_work_in_the_output_folder_is_never_overwritten(grlora):
    grlora("train", *SMALL, "--output", "run")
    status, _, errors = grlora("train", *SMALL, "--set", "train.lr=0.01", "--output", "run")
    assert status == 2 and "train.lr: was 0.05, now 0.01" in errors
    with leased(Folder.at("run"), "run.json"):
        assert "Another process" in grlora("train", *SMALL, "--output", "run")[2]
    for arguments in (["train", "--output", "."], ["study", "rank_sweep", "--output", "run"]):
        assert "already holds other files" in grlora(*arguments)[2]


def test_predict_prints_csv_and_keeps_class_names_as_text(grlora, workplace):
    names = ["=sum", 'a, "b"', "猫"]
    write_classes(workplace / "images", names, 10)
    grlora(
        "train",
        "--preset",
        "folder",
        *options(VIT | {"data.path": "images", "data.classes": 3, "data.tasks": 2}),
        "--output",
        "run",
    )
    status, output, _ = grlora("predict", "run/model", "images")
    lines = list(csv.DictReader(io.StringIO(output)))
    assert status == 0 and len(lines) == 30
    assert [line["label"] for line in lines] == [Path(line["path"]).parent.name.replace("=", "'=") for line in lines]


def test_trials_are_sized_to_the_nodes():
    laptop, box = [{"CPU": 8.0}], [{"CPU": 4.0}, {"CPU": 16.0, "GPU": 2.0}]
    assert allocate(Placement(), laptop, 1, True) == Allocation(1, 0, 8)
    assert allocate(Placement(max_concurrent=2), laptop, 2, True) == Allocation(2, 0, 2)
    assert allocate(Placement(), laptop, 2, True, is_timed=True) == Allocation(1, 0, 1)
    assert allocate(Placement(), box, 1, True) == Allocation(2, 0.25, 8)
    assert allocate(Placement(), box, 1, False) == Allocation(8, 1, 2)
    with pytest.raises(InputError, match="needs 3 worker"):
        allocate(Placement(), box, 3, False)


def test_credentials_are_removed_from_uris():
    assert redact("at s3://key:se/cr@et@bucket/a?token=abc&b=1 now") == "at s3://bucket/a?token=***&b=1 now"
