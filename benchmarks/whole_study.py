"""A 48-setting study against running each setting alone with exhaustive routing, two at a time on two cores."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import yaml
from common import given_settings

STREAM = {"data.classes": 20, "model.image_size": 48}
SPACE = {"lora.rank": [5, 10, 20], "lms.weight": [0, 1], "gms.weight": [0, 0.5, 1, 2], "gms.tau": [0.1, 1]}
EXHAUSTIVE = {"routing.kind": "exhaustive"}


def timed(*commands: list[str]) -> float:
    """The wall time of these grlora commands, run together with a thread each."""
    start, environment = time.perf_counter(), os.environ | {"OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "grlora"]
    processes = [subprocess.Popen(command + each, stdout=subprocess.DEVNULL, env=environment) for each in commands]
    if any([process.wait() for process in processes]):  # noqa: C419
        sys.exit("A command failed.")
    return time.perf_counter() - start


def study(name: str, settings: dict, **entries: object) -> tuple[float, pd.DataFrame]:
    Path(f"{name}.yaml").write_text(yaml.safe_dump({"preset": "cifar100-mini", "set": settings, **entries}))
    seconds = timed(["study", f"{name}.yaml", "--output", name, "--max-concurrent", "2"])
    return seconds, pd.read_parquet(f"{name}/results.parquet")


def winner(rows: pd.DataFrame) -> dict:
    best = rows.loc[[rows["val_last"].idxmax()]].to_dict("records")[0]
    return {key: best[key] for key in SPACE if key not in best["unread"]}


def main(settings: dict) -> None:
    seconds, rows = study("ours", settings, space=SPACE, prune=True)
    fixed = [f"--set={key}={value}" for key, value in (settings | EXHAUSTIVE).items()]
    pair = timed(*(["train", "--preset=cifar100-mini", *fixed, f"--set=lms.weight={weight}"] for weight in (0, 1)))
    alone = pair * len(rows) / 2
    print(f"study {seconds:.0f} s; alone {alone:.0f} s, from one pair of runs; {alone / seconds:.1f}x", flush=True)

    # The separate runs' results, which sharing reproduces exactly.
    _, grid = study("grid", settings | EXHAUSTIVE, space=SPACE)
    winners = {"study": winner(rows), "grid": winner(grid)}
    print(f"winners by validation: {winners}", flush=True)
    if winners["study"] != winners["grid"]:
        _, runs = study("winners", settings | EXHAUSTIVE, variants=winners, seeds=[1993, 1996, 1997])
        print(runs.groupby("variant")["test_last"].agg(["mean", "std"]).round(2))


if __name__ == "__main__":
    given = STREAM | given_settings(__doc__)
    given |= {"data.path": str(Path(given["data.path"]).absolute())} if "data.path" in given else {}
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(given)
