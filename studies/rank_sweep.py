"""How does accuracy depend on the LoRA rank?

The space is in search_spaces/rank_sweep.yaml. For the options, run this with --help.
"""

from grlora.cli import run_script

if __name__ == "__main__":
    run_script("rank_sweep")
