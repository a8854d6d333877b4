"""A timm ViT's forward pass, with its weights, a low-rank update and any insertions given by the caller."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from grlora.backbones.block import Insertion, Linear, run_block, site_modules
from grlora.backbones.low_rank import SITES, LowRank, Update
from grlora.backbones.pretrained import load_vit
from grlora.config import Config
from grlora.runtime.precision import on_device

QKV = ("query", "key", "value")
# For each site, every layer's weight: (layers, parts, outputs, inputs). `qkv` has three parts, and the others one.
Weights = dict[str, Tensor]
Observer = Callable[[str, int, Tensor], None]  # Takes a site, a layer, and its input as (tokens, inputs) float32.
Factors = dict[str, Iterable[tuple[Tensor, Tensor]]]  # For each site, each layer's up and down.


@cache
def _compiled_block() -> Callable[..., Tensor]:
    # Weights and updates are arguments, so one graph serves every block, task and module.
    return torch.compile(run_block, dynamic=True)


class Bank(NamedTuple):
    """All the modules side by side, so that one pass can give each image a different one."""

    # For each site: (layers, modules, outputs, ranks) and (layers, modules, ranks, inputs).
    factors: dict[str, tuple[Tensor, Tensor]]
    is_present: Tensor  # (modules,): where false, the factors are filler.


class Backbone:
    """The pre-trained network.

    Args:
        targets: The weights that updates change, as values of `lora.targets`.
        is_trained: Whether the method trains the network's own parameters, and so needs a copy of it.

    Attributes:
        pretrained: W0, the weights of `qkv` and of each targeted site.
        targets: For each targeted site, which of its parts updates change.
    """

    def __init__(
        self, config: Config, device: torch.device, targets: Sequence[str] = (), is_trained: bool = False
    ) -> None:
        precision = on_device(config.train.precision, device)
        is_bf16 = precision != "fp32"
        self.device, self.dtype = device, torch.bfloat16 if is_bf16 else torch.float32
        # Without casts, the tokens stay in bf16 from the first block to the last.
        self._is_castless = precision == "bf16" and not is_trained
        self.model = load_vit(config.model)
        if is_trained or is_bf16 or device.type != "cpu":
            self.model = copy.deepcopy(self.model).to(device)
        self.layers, self.width = len(self.model.blocks), self.model.embed_dim
        parts = {site: [0] * (site in targets) for site in SITES} | {
            "qkv": [QKV.index(each) for each in QKV if each in targets]
        }
        self.targets = {site: torch.tensor(chosen, device=device) for site, chosen in parts.items() if chosen}
        self.pretrained: Weights = {site: self._stacked(site) for site in dict.fromkeys(["qkv", *self.targets])}
        for module in self.model.modules():
            if isinstance(module, nn.Linear) and not is_trained:  # Autocast would repeat these casts in every pass.
                module.to(self.dtype)
        if self._is_castless:
            self.model.blocks.to(self.dtype)
            self.model.blocks[0].register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())  # For timm's pass.
        self._placements = {  # (parts, targets)
            site: F.one_hot(chosen, self.pretrained[site].shape[1]).T.to(self.dtype)
            for site, chosen in self.targets.items()
        }
        self._compile = bool(targets) and config.train.compile and device.type == "cuda"
        model = self.model
        self._pools_class_token = (
            model.global_pool == "token" and model.attn_pool is None and not hasattr(model, "dist_token")
        )
        self._rope: Tensor | None = None

    def _stacked(self, site: str) -> Tensor:
        weights = [torch.cat([layer.weight for layer in site_modules(block, site)]) for block in self.model.blocks]
        return torch.stack(weights).unflatten(1, (3 if site == "qkv" else 1, -1))

    def other_parameters(self) -> dict[str, Tensor]:
        """The network's parameters by name, less those whose place `Weights` take."""
        replaced = {
            layer.weight
            for block in self.model.blocks
            for site in self.pretrained
            for layer in site_modules(block, site)
        }
        return {name: tensor for name, tensor in self.model.named_parameters() if tensor not in replaced}

    def merged(self, weights: Weights, update: Update) -> Weights:
        return weights | {
            site: weights[site].index_add(1, self.targets[site], part.dense()) for site, part in update.items()
        }

    def embed(self, images: Tensor) -> Tensor:
        """The tokens, (images, tokens, width), of inputs of shape (images, 3, size, size)."""
        with self.autocast():
            tokens = self.model._pos_embed(self.model.patch_embed(images))
            if isinstance(tokens, tuple):  # An EVA's rotary embedding is the same for every batch.
                tokens, self._rope = tokens
            return self.model.norm_pre(tokens)

    def _factors(self, site: str, update: LowRank) -> tuple[Tensor, Tensor]:
        """One pair for all the site's parts: (layers, parts · outputs, ranks) and (layers, ranks, inputs)."""
        placed = update.up.to(self.dtype).transpose(1, 2)[:, None] * self._placements[site][:, None, :, None]
        return placed.flatten(3).flatten(1, 2), update.down.to(self.dtype).flatten(1, 2)

    def features(
        self,
        tokens: Tensor,
        weights: Weights,
        update: Update | None = None,
        insertions: Mapping[int, Insertion] | None = None,
        observe: Observer | None = None,
    ) -> Tensor:
        """The features, (images, width) float32, of `tokens` under `weights + update`.

        `insertions` holds prompts, prefixes and bottlenecks by the block's index. `observe` sees each site's input.
        """
        factors: Factors = {site: zip(*self._factors(site, part), strict=True) for site, part in (update or {}).items()}
        return self._through_blocks(tokens, weights, factors, insertions or {}, observe)

    def _through_blocks(
        self,
        tokens: Tensor,
        weights: Weights,
        factors: Factors,
        insertions: Mapping[int, Insertion],
        observe: Observer | None = None,
    ) -> Tensor:
        is_plain = not insertions and not any(each.requires_grad for each in weights.values())
        run = _compiled_block() if self._compile and torch.is_grad_enabled() and is_plain else run_block
        # A method's own insertions are in fp32, and need autocast.
        is_cast = self.dtype == torch.bfloat16 and (bool(insertions) or not self._is_castless)
        tokens = tokens.to(self.dtype) if self._is_castless else tokens
        layers = {site: each.to(self.dtype).flatten(1, 2).unbind() for site, each in weights.items()}
        pairs, start, prompts = {site: iter(each) for site, each in factors.items()}, self.model.num_prefix_tokens, 0
        for layer, block in enumerate(self.model.blocks):
            insertion = insertions.get(layer)
            if insertion and insertion.prompts is not None:
                added = insertion.prompts.expand(len(tokens), -1, -1).to(tokens.dtype)
                tokens, prompts = (
                    torch.cat([tokens[:, :start], added, tokens[:, start:]], dim=1),
                    prompts + added.shape[1],
                )
            linears = {
                site: Linear(each[layer], *(next(pairs[site]) if site in pairs else ()))
                for site, each in layers.items()
            }
            watch = observe and partial(self._observe, observe, layer)
            is_last = layer == self.layers - 1 and self._pools_class_token
            with torch.autocast(self.device.type, torch.bfloat16, enabled=is_cast):
                tokens = (run_block if is_last else run)(
                    block, tokens, linears, 1 if is_last else None, self._rope, insertion, watch
                )
        if prompts:  # Pooling is over the image's own tokens.
            tokens = torch.cat([tokens[:, :start], tokens[:, start + prompts :]], dim=1)
        with self.autocast():
            return self.model.forward_head(self.model.norm(tokens.float()), pre_logits=True).float()

    def _observe(self, observe: Observer, layer: int, site: str, inputs: Tensor) -> None:
        with torch.autocast(self.device.type, enabled=False):
            observe(site, layer, inputs.flatten(0, 1).float())

    def _piece(self, tokens: Tensor) -> int:
        """Images in a pass without gradients. On a CPU, few enough for the activations to stay in the cache."""
        return max(1, (2**16 if self.device.type == "cuda" else 2**11) // tokens.shape[1])

    @torch.no_grad()
    def infer(
        self, tokens: Tensor, weights: Weights, update: Update | None = None, observe: Observer | None = None
    ) -> Tensor:
        """`features` without gradients, for any number of images."""
        parts = tokens.split(self._piece(tokens))
        return torch.cat([self.features(part, weights, update, observe=observe) for part in parts])

    def bank(self, modules: Sequence[Update]) -> Bank:
        present, factors = [module for module in modules if module], {}
        for site in present[0] if present else ():
            rank = max(module[site].up.shape[-1] for module in present)
            pairs = (self._factors(site, (module or present[0])[site].padded(rank)) for module in modules)
            ups, downs = zip(*pairs, strict=True)
            factors[site] = torch.stack(ups, dim=1), torch.stack(downs, dim=1)
        return Bank(factors, torch.tensor([bool(module) for module in modules], device=self.device))

    @torch.no_grad()
    def infer_each(self, tokens: Tensor, weights: Weights, bank: Bank, images: Tensor, modules: Tensor) -> Tensor:
        """The features of each of `images` under its entry in `modules`, all in the same passes."""

        def picked(pair: tuple[Tensor, Tensor], chosen: Tensor) -> Iterable[Any]:
            return ((up.index_select(0, chosen), down.index_select(0, chosen)) for up, down in zip(*pair, strict=True))

        features = []
        for rows, chosen in zip(images.split(self._piece(tokens)), modules.split(self._piece(tokens)), strict=True):
            factors = {site: picked(pair, chosen) for site, pair in bank.factors.items()}
            features.append(self._through_blocks(tokens[rows], weights, factors, {}))
        return torch.cat(features)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)
