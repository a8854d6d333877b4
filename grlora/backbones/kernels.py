"""A ViT's matrix products and attention, each through the routine that is fastest for its device and precision."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@cache
def is_mkl_held_back() -> bool:
    """Whether this is an AMD processor with AVX-512. MKL leaves that unused there, and oneDNN is twice as fast."""
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_f") and capabilities.get("sse4a"))  # Only AMD has SSE4a.


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return _onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (weight,) = ctx.saved_tensors
        return _onednn_linear(gradient, weight.T, None), None, None


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` of (rows, inputs). In bf16, torch takes oneDNN by itself."""
    is_fp32_on_cpu = weight.is_cpu and weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    is_frozen = not weight.requires_grad and (bias is None or not bias.requires_grad)
    if is_fp32_on_cpu and is_frozen and is_mkl_held_back() and torch.backends.mkldnn.is_available():
        return _FrozenLinear.apply(inputs, weight, bias)
    return F.linear(inputs, weight, bias)


class _CpuAttention(torch.autograd.Function):
    """The fused forward pass, with plain products backward. In bf16, the fused backward pass is slow on a CPU."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        ctx.save_for_backward(query, key, value)
        return F.scaled_dot_product_attention(query, key, value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        query, key, value, outer = (each.flatten(0, 1).contiguous() for each in (*ctx.saved_tensors, gradient))
        scale = query.shape[2] ** -0.5
        # Softmax ignores a shift that all keys share. Without it the scores are small, and lose less to rounding.
        key = (key - key.mean(dim=1, keepdim=True)).mul_(scale)
        weights = (query @ key.mT).softmax(dim=2)
        of_scores = torch._softmax_backward_data(outer @ value.mT, weights, 2, weights.dtype)
        gradients = of_scores @ key, (of_scores.mT @ query).mul_(scale), weights.mT @ outer
        return tuple(each.unflatten(0, gradient.shape[:2]) for each in gradients)


def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Scaled dot-product attention of (images, heads, tokens, width) tensors."""
    if value.is_cpu and value.requires_grad and query.dtype == key.dtype == value.dtype == torch.bfloat16:
        return _CpuAttention.apply(query, key, value)
    return F.scaled_dot_product_attention(query, key, value)


def gram(rows: Tensor) -> Tensor:
    """rowsᵀ rows."""
    return linear(rows.T, rows.T, None)
