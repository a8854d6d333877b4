"""The layouts of the GR-LoRA paper's Tables 1 to 4, from made-up studies under its protocols."""

import pandas as pd
from made_up import assert_compiles, cells, grid, made_up, named

from grlora.store.folder import Folder
from grlora_analysis.data import Study
from grlora_analysis.paper import write
from grlora_analysis.results import results

LEADS = {"gr-lora": 3, "e-gr-lora": 2, "slca": 0, "joint": 9}
DEFAULTS = {"method": "gr-lora", "data.tasks": 10, "lora.rank": 10, "lms.weight": 1.0, "gms.weight": 1.0}


def study_of(preset, space, seeds=range(3), **definition):
    def accuracy(values, seed):
        return 80.0 + seed + LEADS[values.get("method", "gr-lora")] - values.get("data.tasks", 0) / 10

    files = made_up(space, accuracy, seeds, {key: DEFAULTS[key] for key in space[0]}, preset=preset, **definition)
    files.results["setting"] = files.results["method"] + files.results["changed"]
    files.results["keeps_images"] = files.results["method"] == "joint"
    return files


def line_of(table, name):
    return next(row for row in table.text_rows() if row[0] == name)[1:]


def test_methods_by_data_set_and_tasks_with_the_best_in_bold_and_the_published_below(tmp_path):
    space = grid(method=list(LEADS), data__tasks=[50, 20])
    table = write([study_of(preset, space) for preset in ("cifar100", "imagenet-r")], Folder.at(tmp_path)).tables[0]
    assert table.spans() == [
        [("", 1), ("CIFAR-100", 4), ("ImageNet-R", 4)],
        [("", 1), *[("20 tasks", 2), ("50 tasks", 2)] * 2],
    ]
    lines = {line.split(" & ")[0]: line for line in (tmp_path / "tables/paper-accuracy.tex").read_text().splitlines()}
    assert (
        lines["GR-LoRA"].startswith(r"GR-LoRA & \textbf{82.00 $\pm$ 1.00}") and lines["E-GR-LoRA"].count("underl") == 8
    )
    assert "textbf" not in lines["Joint (keeps old images)"] + lines["GR-LoRA (published)"]
    assert line_of(table, "GR-LoRA (published)")[::2] == [
        "91.46 ± 0.11",
        "90.03 ± 0.28",
        "80.23 ± 0.27",
        "76.74 ± 0.63",
    ]
    assert pd.read_csv(tmp_path / "tables/paper-accuracy.csv")["ImageNet-R, 50 tasks, Avg"][0] == 79
    assert_compiles(tmp_path)


def test_published_figures_appear_only_under_their_own_protocol(tmp_path):
    space = grid(method=["gr-lora", "slca"])
    studies = [study_of("cub200", space), study_of("imagenet-a", space, set={"train.epochs": 1})]
    table = write(studies, Folder.at(tmp_path)).tables[0]
    assert table.title.endswith("10 tasks") and len(table.spans()) == 1 and "differ in train.epochs" in table.note
    assert line_of(table, "SLCA (published)") == ["84.68 ± 0.09", "90.77 ± 0.79", "–", "–"]
    assert cells(results(Study(studies[0])).tables[0], "Published last")[0] == "89.91 (GR-LoRA Table 2)"
    assert "Published last" not in results(Study(studies[1])).tables[0].header


def test_an_ablation_has_a_tick_or_a_cross_for_each_part(tmp_path):
    files = study_of("imagenet-r", grid(gms__weight=[0.0, 1.0], lms__weight=[0.0, 1.0]), set={"data.tasks": 20})
    table = named(write([files], Folder.at(tmp_path)), "paper-ablation")
    assert table.header[:4] == ["Method", "CA", "LMS", "GMS"]
    assert ["".join(row[1:4]) for row in table.rows] == ["✓××", "✓✓×", "✓×✓", "✓✓✓"]
    assert [each.mean for each in cells(table, "Published, Last")] == [78.22, 79.12, 79.65, 80.23]
    assert_compiles(tmp_path)


def test_costs_join_studies_and_a_setting_that_both_ran_is_one_row(tmp_path):
    fixed = {"set": {"data.tasks": 20}}
    methods = study_of("imagenet-r", grid(method=["slca", "gr-lora"]), **fixed)
    ranks = study_of("imagenet-r", grid(lora__rank=[5, 10]), range(2, 5), **fixed)
    table = named(write([methods, ranks], Folder.at(tmp_path)), "paper-cost")
    assert cells(table, "Method")[:3] == ["SLCA", "GR-LoRA", "GR-LoRA, lora.rank=5"]
    assert line_of(table, "GR-LoRA")[3] == "85.00 ± 1.58"  # Seeds 0 to 4, each once.
    assert line_of(table, "GR-LoRA, lora.rank=5 (published)") == ["17.62", "–", "0.38", "80.22", "84.98"]


def test_studies_that_fix_other_values_never_share_a_cell(tmp_path):
    space = grid(method=["gr-lora"])
    studies = [study_of("cub200", space, set=fixed) for fixed in ({}, {"train.epochs": 2}, {"data.classes": 50})]
    table = write(studies, Folder.at(tmp_path)).tables[0]
    assert [text for text, _ in table.spans()[0]] == ["", "CUB-200 (classes=null)", "CUB-200 (classes=50)"]
    assert cells(table, "Method")[:2] == ["GR-LoRA", "GR-LoRA, train.epochs=2"]
