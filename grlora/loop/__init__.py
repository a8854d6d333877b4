"""The one task loop that every method runs through, in plain PyTorch."""

from grlora.loop.fit import Progress
from grlora.loop.run import Report, run
from grlora.loop.single import run_single

__all__ = ["Progress", "Report", "run", "run_single"]
