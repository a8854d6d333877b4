"""One block of a timm ViT or EVA, run with weights, low-rank updates and insertions that the caller gives."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from grlora.backbones import kernels


class Linear(NamedTuple):
    """A site's weight in one layer, and the factors of its update. Factors with three axes have one for each image."""

    weight: Tensor
    up: Tensor | None = None
    down: Tensor | None = None


class Insertion(NamedTuple):
    """What a method adds to one block, besides low-rank updates. A first axis of 1 serves every image."""

    prompts: Tensor | None = None  # (images, length, width): tokens that join the input, and stay for later blocks.
    prefix: tuple[Tensor, Tensor] | None = None  # Keys and values, each (images, length, width), for this block alone.
    # Takes the tokens after attention, (images, tokens, width). Its output is added beside the MLP's.
    bottleneck: Callable[[Tensor], Tensor] | None = None


def site_modules(block: Any, site: str) -> list[Any]:
    """The timm layers whose weights make up a site."""
    attention = block.attn
    if site == "qkv":
        return [attention.qkv] if attention.qkv is not None else [attention.q_proj, attention.k_proj, attention.v_proj]
    return [attention.proj if site == "proj" else getattr(block.mlp, site)]


def _qkv_bias(block: Any) -> Tensor | None:
    attention, layers = block.attn, site_modules(block, "qkv")
    if getattr(attention, "q_bias", None) is not None:
        return torch.cat([attention.q_bias, attention.k_bias, attention.v_bias])
    if len(layers) == 1:
        return layers[0].bias
    return torch.cat([torch.zeros_like(each.weight[:, 0]) if each.bias is None else each.bias for each in layers])


def _apply(x: Tensor, linear: Linear, bias: Tensor | None) -> Tensor:
    """The update acts on activations, never on the weight."""
    weight, up, down = linear
    inputs = x.flatten(0, 1).to(weight.dtype)
    outputs = kernels.linear(inputs, weight, bias if bias is None else bias.to(weight.dtype))
    if up is not None and down is not None:
        if up.ndim == 2:
            outputs = outputs.addmm_(inputs @ down.T, up.T)
        else:
            outputs.unflatten(0, x.shape[:2]).baddbmm_(inputs.unflatten(0, x.shape[:2]) @ down.mT, up.mT)
    return outputs.view(*x.shape[:2], -1)


def _rotated(attention: Any, heads: Tensor, rope: Tensor) -> Tensor:
    """Rotary position embedding of the patches, which are the last tokens."""
    from timm.layers import apply_rot_embed_cat

    others, patches = heads.split([heads.shape[2] - rope.shape[-2], rope.shape[-2]], dim=2)
    return torch.cat([others, apply_rot_embed_cat(patches, rope, half=attention.rotate_half)], dim=2)


def _attend(
    block: Any, qkv: Tensor, kept: int | None, rope: Tensor | None, prefix: tuple[Tensor, Tensor] | None
) -> Tensor:
    attention = block.attn
    query, key, value = (
        part.transpose(1, 2) for part in qkv.view(*qkv.shape[:2], 3, attention.num_heads, -1).unbind(2)
    )
    query, key = attention.q_norm(query[:, :, :kept] if kept else query), attention.k_norm(key)
    if rope is not None:
        key = _rotated(attention, key, rope).to(value.dtype)
        query = (query if kept else _rotated(attention, query, rope)).to(value.dtype)
    if prefix is not None:
        added = (
            each.expand(len(qkv), -1, -1).unflatten(2, (attention.num_heads, -1)).transpose(1, 2) for each in prefix
        )
        key, value = (torch.cat([new.to(own.dtype), own], dim=2) for new, own in zip(added, (key, value), strict=True))
    return attention.norm(kernels.attention(query, key, value).transpose(1, 2).flatten(2))


def _scaled(block: Any, branch: int, x: Tensor) -> Tensor:
    """Layer scale, which a ViT keeps in a module and an EVA in a tensor."""
    if hasattr(block, "ls1"):
        return (block.ls1 if branch == 1 else block.ls2)(x)
    gamma = block.gamma_1 if branch == 1 else block.gamma_2
    return x if gamma is None else gamma * x


def run_block(
    block: Any,
    x: Tensor,
    linears: Mapping[str, Linear],
    kept: int | None = None,
    rope: Tensor | None = None,
    insertion: Insertion | None = None,
    observe: Callable[[str, Tensor], None] | None = None,
) -> Tensor:
    """The block's output for its first `kept` tokens. Sites that `linears` lacks use the block's own layers."""

    def through(site: str, inputs: Tensor) -> Tensor:
        if observe is not None:
            observe(site, inputs)
        if site == "qkv":
            return _apply(inputs, linears[site], _qkv_bias(block))
        (layer,) = site_modules(block, site)
        return _apply(inputs, linears.get(site) or Linear(layer.weight), layer.bias)

    attended = _attend(block, through("qkv", block.norm1(x)), kept, rope, insertion and insertion.prefix)
    x = (x[:, :kept] if kept else x) + _scaled(block, 1, through("proj", attended))
    mlp, inputs = block.mlp, block.norm2(x)
    is_gated = type(mlp).__name__ != "Mlp"
    outputs = _scaled(block, 2, mlp(inputs) if is_gated else through("fc2", mlp.norm(mlp.act(through("fc1", inputs)))))
    return x + outputs + insertion.bottleneck(x).to(x.dtype) if insertion and insertion.bottleneck else x + outputs
