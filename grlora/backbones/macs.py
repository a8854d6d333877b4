"""Count multiply-accumulates as the GR-LoRA paper's Table 4 does."""

import math
from collections.abc import Callable

import torch
from torch.utils.flop_counter import FlopCounterMode

aten = torch.ops.aten
# Linear layers, convolutions and four for each value in a layer norm; not the attention products.
_COUNTED = [aten.mm, aten.addmm, aten.addmm_, aten.convolution, aten.native_layer_norm]
_FORMULAS = {
    aten.native_layer_norm: lambda shape, *_, **__: 2 * 4 * math.prod(shape),
    aten.addmm_: lambda _, left, right, **__: 2 * math.prod(left) * right[1],
}
if torch.backends.mkldnn.is_available():
    _COUNTED.append(torch.ops.mkldnn._linear_pointwise)
    _FORMULAS[_COUNTED[-1]] = lambda inputs, weight, *_, **__: 2 * math.prod(inputs) * weight[0]


def count_macs(forward: Callable[[], object]) -> int:
    with torch.no_grad(), FlopCounterMode(display=False, custom_mapping=_FORMULAS) as counter:
        forward()
    flops = counter.get_flop_counts()["Global"]
    return sum(flops.get(operation, 0) for operation in _COUNTED) // 2
