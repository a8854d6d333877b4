"""grlora's version, and those of the libraries that decide what a run computes."""

from importlib.metadata import version

VERSION = "0.3.0"  # Here, because cluster nodes and MLflow models run a copy that is not installed.
LIBRARIES = ("torch", "torchvision", "timm", "numpy", "pillow", "pyarrow", "pydantic", "safetensors")


def library_versions() -> dict[str, str]:
    """Without the build, such as +cpu, in which a head and its GPU nodes may differ."""
    return {name: version(name).partition("+")[0] for name in LIBRARIES}
