"""How often a report's verdicts are wrong, and how often they find a real difference, in simulated studies.

python benchmarks/verdicts.py [STUDIES]     the number of studies for each figure; 2,000 by default
"""

import itertools
import math
import sys
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from grlora.comparison import BETTER, WORSE
from grlora.study.files import StudyFiles
from grlora_analysis.data import Study
from grlora_analysis.verdicts import Verdicts

ACCURACY, SEED_EFFECT = 65.0, 3.0  # About those of cifar100-mini, in points.
SHAPES = {4: (2, 2), 12: (4, 3), 48: (4, 4, 3)}  # Each number of settings as a grid of several keys.


@dataclass(frozen=True)
class Design:
    shape: tuple[int, ...]  # The number of values of each key. A grid of several keys has a table for each too.
    seeds: int
    images: int = 1500
    noise: float = 1.0  # The standard deviation of a run in points, apart from its seed's effect.
    noisy: int | None = None  # The setting that is ten times as noisy. The reference is 0.
    gap: float = 0.0  # Setting 1's lead, in standard deviations of its paired difference from the reference.
    is_picked: bool = False  # The default is not run, and validation shares all of the test's luck.
    is_shared: bool = False  # The first key alone changes training, which carries nine tenths of the variance.


def _files(design: Design) -> StudyFiles:
    """A grid as a study stores it, still without accuracies."""
    keys = [f"key{place}" for place in range(len(design.shape))]
    lines = [
        dict(zip(keys, values, strict=True))
        | {"setting": str(number), "seed": seed, "training": f"{values[0] if design.is_shared else number} {seed}"}
        for number, values in enumerate(itertools.product(*map(range, design.shape)))
        for seed in range(design.seeds)
    ]
    fixed = {"variant": "", "stage": "grid", "role": None, "status": "finished", "method": "gr-lora"}
    definition = {"name": "simulated", "preset": "quick", "search": "grid", "set": {}, "variants": {}}
    description = {"definition": definition, "keys": keys, "default_setting": None}
    variants = {"": {"defaults": dict.fromkeys(keys, -1 if design.is_picked else 0)}}
    rows = pd.DataFrame(lines).assign(**fixed, unread="", changed="{}")
    return StudyFiles(description | {"variants": variants}, rows, pd.DataFrame())


def _accuracies(design: Design, random: np.random.Generator) -> np.ndarray:
    """(settings, seeds), as counts of correct images."""
    settings = math.prod(design.shape)
    scales = np.where(np.arange(settings) == design.noisy, 10, 1) * design.noise
    luck = random.normal(size=(settings, design.seeds))
    if design.is_shared:
        trainings = random.normal(size=(design.shape[0], design.seeds)).repeat(settings // design.shape[0], 0)
        luck = math.sqrt(0.1) * luck + math.sqrt(0.9) * trainings
    accuracies = ACCURACY + SEED_EFFECT * random.normal(size=design.seeds) + scales[:, None] * luck
    accuracies[1] += design.gap * math.hypot(*scales[:2])
    return 100 * np.clip(np.round(accuracies * design.images / 100), 0, design.images) / design.images


def simulate(design: Design, studies: int, seed: int = 0) -> float:
    """The percentage of studies with any verdict in any table; or, with a gap, of those that find it."""
    random, study, count = np.random.default_rng(seed), Study(_files(design)), 0
    for _ in range(studies):
        for run, accuracy in zip(study.rows, _accuracies(design, random).ravel().tolist(), strict=True):
            run["test_last"] = run["val_last"] = accuracy
        found = Verdicts(study)
        if design.gap:
            main = found.groups[0].contrast
            other, wanted = ("0", WORSE) if main.reference == "1" else ("1", BETTER)
            count += main.differences[other].verdict == wanted
        else:
            differences = (each for contrast in found.contrasts for each in contrast.differences.values())
            count += any(each.verdict in (BETTER, WORSE) for each in differences)
    return 100 * count / studies


def main(studies: int) -> None:
    def line(title: str, designs: list[Design]) -> None:
        figures = (f"{simulate(design, studies, seed):.1f}" for seed, design in enumerate(designs))
        print(f"| {title} | {' | '.join(figures)} |", flush=True)

    plain = [Design((settings,), seeds) for settings in SHAPES for seeds in (2, 3, 5)]
    crossed = [replace(design, shape=SHAPES[design.shape[0]]) for design in plain]
    print(f"Studies with any verdict (%), of {studies:,} with no true difference. Columns are settings × seeds.\n")
    print(f"| Study | {' | '.join(f'{each.shape[0]} × {each.seeds}' for each in plain)} |\n|---|{'--:|' * len(plain)}")
    line("One key", plain)
    line("Several keys, each with its table", crossed)
    line("Settings that share trainings", [replace(design, is_shared=True) for design in crossed])
    line("The best as the reference", [replace(design, is_picked=True) for design in plain])
    line("100 test images", [replace(design, images=100) for design in plain])
    line("One setting ten times as noisy", [replace(design, noisy=2) for design in plain])
    line("The reference ten times as noisy", [replace(design, noisy=0) for design in plain])

    gap = Design((4,), 3, gap=3)
    print("\nStudies that find a gap of three standard deviations (%), with 4 settings and 3 seeds.\n")
    print("| Study | Found |\n|---|--:|")
    line("One key", [gap])
    line("Two keys, each with its table", [replace(gap, shape=(2, 2))])
    line("The best as the reference", [replace(gap, is_picked=True)])
    line("Another setting ten times as noisy", [replace(gap, noisy=2)])
    # With more noise than this, the gap would run past 100%.
    line("The setting itself ten times as noisy", [replace(gap, noisy=1, noise=0.4)])


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 2000)
