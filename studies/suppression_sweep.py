"""How much do the LMS and GMS weights, and τ, matter?

The space is in search_spaces/suppression_sweep.yaml. For the options, run this with --help.
"""

from grlora.cli import run_script

if __name__ == "__main__":
    run_script("suppression_sweep")
