"""Which method is best under one protocol, and at what cost?

The space is in search_spaces/compare_methods.yaml. For the options, run this with --help.
"""

from grlora.cli import run_script

if __name__ == "__main__":
    run_script("compare_methods")
