"""The libraries that decide what a run computes."""

from importlib.metadata import version

LIBRARIES = ("torch", "torchvision", "timm", "numpy", "pillow", "pyarrow", "pydantic", "safetensors")


def library_versions() -> dict[str, str]:
    """Without the build, such as +cpu, in which a head and its GPU nodes may differ."""
    return {name: version(name).partition("+")[0] for name in LIBRARIES}
