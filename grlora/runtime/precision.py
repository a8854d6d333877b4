"""Which precision a ViT's passes take: what the hardware does quickly, and what stored results began with."""

from collections.abc import Mapping
from typing import Any

import torch

from grlora.runtime.machine import usable_gpus


def has_bf16(device: torch.device) -> bool:
    """Whether the device multiplies in bf16 in hardware. Emulating it is far slower than fp32."""
    if device.type == "cuda":
        return usable_gpus() > 0 and torch.cuda.get_device_capability(device)[0] >= 8
    # The second test fails where ONEDNN_MAX_CPU_ISA switches the instructions off.
    return bool(torch.cpu.get_capabilities().get("avx512_bf16") and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def on_device(setting: str, device: torch.device) -> str:
    """The precision that the setting `train.precision` stands for on this device."""
    return setting if setting != "auto" else "bf16" if has_bf16(device) else "fp32"


def before_recording(setting: str, is_on_gpu: bool) -> str:
    """What the setting stood for up to 0.3, which did not record it."""
    return "fp32" if setting == "fp32" or (setting == "auto" and not is_on_gpu) else "bf16-mixed"


def recorded(setting: str, environment: Mapping[str, Any]) -> str:
    """The precision of a stored result or checkpoint, given its `environment`."""
    return str(environment.get("precision") or before_recording(setting, environment["device"] != "cpu"))
