"""Ends what is left of an embedded Ray once its driver has gone. After kill -9, its agents would wait a minute.

The driver writes the ids of Ray's processes to standard input, which closes however the driver ends.
"""

import shutil
import sys
from contextlib import suppress

import psutil

if __name__ == "__main__":
    processes = []
    for line in sys.stdin:
        with suppress(psutil.Error):
            processes.append(psutil.Process(int(line)))
    for process in processes:
        with suppress(psutil.Error):
            process.kill()  # psutil refuses if the id has passed to another process.
    shutil.rmtree(sys.argv[1], ignore_errors=True)
