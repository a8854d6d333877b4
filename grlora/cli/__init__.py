"""The command line. Each command imports what it needs as it runs, so that help and typing errors are quick."""

from grlora.cli.app import main, run_analysis, run_script

__all__ = ["main", "run_analysis", "run_script"]
