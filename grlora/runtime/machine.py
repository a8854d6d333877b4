"""What this machine really lets a process use."""

import os
import time
import warnings
from functools import cache

import joblib
import torch


def usable_cpus() -> int:
    """Within the process's affinity and its container's quota."""
    return int(joblib.cpu_count())


def thread_limit() -> int | None:
    """The user's limit on a process's threads. OpenMP takes a list, whose first number is the outermost."""
    given = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return int(given) if given.isdecimal() and int(given) else None


def limit_threads(threads: int | None = None) -> None:
    """Have torch use `threads`, or else no more than it may. By itself it counts all the host's cores."""
    torch.set_num_threads(threads or min(torch.get_num_threads(), usable_cpus(), thread_limit() or usable_cpus()))


@cache
def usable_gpus() -> int:
    """The GPUs that this build of torch can run on. Ray also counts Apple's, and cards whose driver is too old."""
    with warnings.catch_warnings(action="ignore"):
        if not torch.cuda.is_available():
            return 0
        count = torch.cuda.device_count()
        built = [int(name[3:].rstrip("af")) for name in torch.cuda.get_arch_list() if name.startswith("sm_")]
        capabilities = (torch.cuda.get_device_capability(index) for index in range(count))
        return count if all(10 * major + minor >= min(built, default=0) for major, minor in capabilities) else 0


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if usable_gpus() else torch.device("cpu")


def now(device: torch.device) -> float:
    """A clock's seconds, once the device has finished its work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
