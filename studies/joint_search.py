"""Can a search over all the settings at once beat the defaults?

The space is in search_spaces/joint_search.yaml. For the options, run this with --help.
"""

from grlora.cli import run_script

if __name__ == "__main__":
    run_script("joint_search")
