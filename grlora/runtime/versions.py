"""grlora's version, and those of the libraries that decide what a run computes."""

import hashlib
from importlib.metadata import version
from pathlib import Path

VERSION = "0.4.0"  # Here, because cluster nodes and MLflow models run a copy that is not installed.
LIBRARIES = ("torch", "torchvision", "timm", "numpy", "pillow", "pyarrow", "pydantic", "safetensors")


def library_versions() -> dict[str, str]:
    """Without the build, such as +cpu, in which a head and its GPU nodes may differ."""
    return {name: version(name).partition("+")[0] for name in LIBRARIES}


def _code_digest() -> str:
    """Of the packages that decide what a run computes. Taken at import, so that it is of the code that runs."""
    root, digest = Path(__file__).parents[1], hashlib.sha256()
    for package in ("adapters", "backbones", "config", "data", "heads", "loop", "methods", "plan", "projectors"):
        for file in sorted((root / package).rglob("[!.]*.py")):
            digest.update(file.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()[:16]


CODE_DIGEST = _code_digest()
