"""How do ζ, β and ε trade learning new tasks against keeping old ones?

The space is in search_spaces/projector_sweep.yaml. For the options, run this with --help.
"""

from grlora.cli import run_script

if __name__ == "__main__":
    run_script("projector_sweep")
