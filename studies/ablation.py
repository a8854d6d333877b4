"""What does each part of GR-LoRA add?

The space is in search_spaces/ablation.yaml. For the options, run this with --help.
"""

from grlora.cli import run_script

if __name__ == "__main__":
    run_script("ablation")
