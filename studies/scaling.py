"""How do accuracy, time and memory grow with tasks, backbone, images and workers?

The space is in search_spaces/scaling.yaml. For the options, run this with --help.
"""

from grlora.cli import run_script

if __name__ == "__main__":
    run_script("scaling")
