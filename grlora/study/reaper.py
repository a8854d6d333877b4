"""Waits for the driver to end, however it does, and then ends what is left of its embedded Ray.

After kill -9, Ray's agents would wait a minute for their head. They are known by their private HOME.
"""

import shutil
import sys
from contextlib import suppress

import psutil

if __name__ == "__main__":
    home = sys.argv[1]
    sys.stdin.read()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("HOME") == home:
                process.kill()
    shutil.rmtree(home, ignore_errors=True)
