"""A timm ViT's forward pass, with the attention weights and a low-rank update given by the caller."""

import copy
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from grlora.backbones.low_rank import LowRank
from grlora.backbones.pretrained import load_vit
from grlora.config import Config

QKV = ("query", "key", "value")
Observer = Callable[[int, Tensor], None]


def _block(block: Any, x: Tensor, weight: Tensor, up: Tensor | None, down: Tensor | None, kept: int | None) -> Tensor:
    """One block's output for the first `kept` tokens. The update acts on activations, never on the weight."""
    attention = block.attn
    inputs = block.norm1(x).flatten(0, 1).to(weight.dtype)
    qkv = F.linear(inputs, weight, attention.qkv.bias)
    if up is not None and down is not None:
        if up.ndim == 2:
            qkv = qkv.addmm_(F.linear(inputs, down), up.T)
        else:  # Each image has its own update.
            qkv.unflatten(0, x.shape[:2]).baddbmm_(inputs.unflatten(0, x.shape[:2]) @ down.mT, up.mT)
    query, key, value = (part.transpose(1, 2) for part in qkv.view(*x.shape[:2], 3, attention.num_heads, -1).unbind(2))
    mixed = F.scaled_dot_product_attention(attention.q_norm(query[:, :, :kept]), attention.k_norm(key), value)
    x = x[:, :kept] + block.ls1(attention.proj(attention.norm(mixed.transpose(1, 2).flatten(2))))
    return x + block.ls2(block.mlp(block.norm2(x)))


@cache
def _compiled_block() -> Callable[..., Tensor]:
    # Weights and updates are arguments, so one graph serves every block, task and module.
    return torch.compile(_block, dynamic=True)


class Bank(NamedTuple):
    """All the modules side by side, so that one pass can give each image a different one."""

    ups: Tensor  # (layers, modules, 3 · width, ranks)
    downs: Tensor  # (layers, modules, ranks, width)
    is_present: Tensor  # (modules,): where false, the factors are filler.


class Backbone:
    """The pre-trained network. `pretrained` is W0: every block's qkv weight, (layers, 3, width, width)."""

    def __init__(self, config: Config, device: torch.device, is_trained: bool = False) -> None:
        precision = config.train.precision
        is_bf16 = precision == "bf16" or (
            precision == "auto" and device.type == "cuda" and torch.cuda.is_bf16_supported(False)
        )
        self.device, self.dtype = device, torch.bfloat16 if is_bf16 else torch.float32
        self.model = load_vit(config.model)
        if is_trained or is_bf16 or device.type != "cpu":
            self.model = copy.deepcopy(self.model).to(device)
        self.layers, self.width = len(self.model.blocks), self.model.embed_dim
        self.pretrained = torch.stack([block.attn.qkv.weight for block in self.model.blocks]).unflatten(1, (3, -1))
        for module in self.model.modules():
            if isinstance(module, nn.Linear) and not is_trained:  # Autocast would repeat these casts in every pass.
                module.to(self.dtype)
        self.targets = torch.tensor([QKV.index(name) for name in config.lora.targets], device=device)
        self._placement = F.one_hot(self.targets, 3).T.to(self.dtype)  # (3, targets)
        self._compile = config.train.compile and device.type == "cuda"
        self._pools_class_token = self.model.global_pool == "token" and self.model.attn_pool is None

    def merged(self, weights: Tensor, update: LowRank) -> Tensor:
        return weights.index_add(1, self.targets, update.dense())

    def embed(self, images: Tensor) -> Tensor:
        with self.autocast():
            return self.model.norm_pre(self.model._pos_embed(self.model.patch_embed(images)))

    def _factors(self, update: LowRank) -> tuple[Tensor, Tensor]:
        """One pair for the whole qkv weight: (layers, 3 · width, ranks) and (layers, ranks, width)."""
        placed = update.up.to(self.dtype).transpose(1, 2)[:, None] * self._placement[:, None, :, None]
        return placed.flatten(3).flatten(1, 2), update.down.to(self.dtype).flatten(1, 2)

    def features(
        self, tokens: Tensor, weights: Tensor, update: LowRank | None = None, observe: Observer | None = None
    ) -> Tensor:
        """(n, width) float32 features under `weights + update`. `observe` sees each attention input."""
        factors = zip(*self._factors(update), strict=True) if update else [(None, None)] * self.layers
        return self._through_blocks(tokens, weights, factors, observe)

    def _through_blocks(
        self, tokens: Tensor, weights: Tensor, factors: Iterable[Any], observe: Observer | None = None
    ) -> Tensor:
        is_compiled = self._compile and torch.is_grad_enabled() and not weights.requires_grad
        run = _compiled_block() if is_compiled else _block
        blocks = zip(self.model.blocks, weights.to(self.dtype).flatten(1, 2), factors, strict=True)
        for layer, (block, weight, (up, down)) in enumerate(blocks):
            if observe is not None:
                observe(layer, block.norm1(tokens.float()).flatten(0, 1))
            with self.autocast():
                if layer == self.layers - 1 and self._pools_class_token:
                    tokens = _block(block, tokens, weight, up, down, 1)
                else:
                    tokens = run(block, tokens, weight, up, down, None)
        with self.autocast():
            return self.model.forward_head(self.model.norm(tokens), pre_logits=True).float()

    def _piece(self, tokens: Tensor) -> int:
        """Images in a pass without gradients. On a CPU, few enough for the activations to stay in the cache."""
        return max(1, (2**16 if self.device.type == "cuda" else 2**11) // tokens.shape[1])

    @torch.no_grad()
    def infer(self, tokens: Tensor, weights: Tensor, update: LowRank | None = None) -> Tensor:
        return torch.cat([self.features(part, weights, update) for part in tokens.split(self._piece(tokens))])

    def bank(self, modules: Sequence[LowRank | None]) -> Bank:
        """At least one module must be present."""
        present = [module for module in modules if module]
        rank = max(module.up.shape[-1] for module in present)
        ups, downs = zip(*(self._factors((module or present[0]).padded(rank)) for module in modules), strict=True)
        is_present = torch.tensor([module is not None for module in modules], device=self.device)
        return Bank(torch.stack(ups, dim=1), torch.stack(downs, dim=1), is_present)

    @torch.no_grad()
    def infer_each(self, tokens: Tensor, weights: Tensor, bank: Bank, images: Tensor, modules: Tensor) -> Tensor:
        """The features of each of `images` under its entry in `modules`, all in the same passes."""
        features = []
        for rows, chosen in zip(images.split(self._piece(tokens)), modules.split(self._piece(tokens)), strict=True):
            pairs = zip(bank.ups, bank.downs, strict=True)
            factors = ((up.index_select(0, chosen), down.index_select(0, chosen)) for up, down in pairs)
            features.append(self._through_blocks(tokens[rows], weights, factors))
        return torch.cat(features)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)
