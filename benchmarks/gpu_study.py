"""`cifar100-mini` trainings an hour in a study on one GPU, with default options, against an earlier release."""

import re
import tempfile
import time
from pathlib import Path

from releases import parser, python

STUDY = "preset: cifar100-mini\nspace: {{lora.rank: [10]}}\nseeds: {seeds}\n"


def measure(name: str, baseline: Path | None, data: Path, trainings: int) -> float:
    """The rate after the first trainings, which include starting the processes."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, start = Path(scratch), time.time()
        (folder / "study.yaml").write_text(STUDY.format(seeds=list(range(trainings))))
        arguments = ["-m", "grlora", "study", "study.yaml", "--set", f"data.path={data}", "--output", "out"]
        (at_once,) = map(int, re.findall(r"Running up to (\d+)", python(baseline, arguments, folder)))
        ends = sorted(file.stat().st_mtime for file in (folder / "out/rows").iterdir())
    rate = 3600 * (trainings - at_once) / (ends[-1] - ends[at_once - 1])
    print(f"{name}: {at_once} at a time, {rate:,.0f} an hour; {trainings} took {time.time() - start:.0f} s", flush=True)
    return rate


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--data", type=Path, required=True, help="CIFAR-100's Parquet files")
    given = options.parse_args()
    after = measure("grlora", None, given.data.absolute(), 48)
    print(f"{after / measure('baseline', given.baseline, given.data.absolute(), 8):.1f}x")
