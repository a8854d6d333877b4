"""Print each dependency pinned to the oldest version that pyproject.toml allows, for pip to install."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
print(*(re.sub(r">=([\d.]+).*", r"==\1", requirement) for requirement in project["dependencies"]), sep="\n")
