"""One task's LoRA (Hu et al., 2022) on a ViT."""

from collections.abc import Callable, Mapping
from typing import Literal

import numpy as np
from pydantic import field_validator

from grlora.adapters.branches import Branches
from grlora.adapters.learned import Learned
from grlora.backbones.low_rank import LowRank, Update, site_name
from grlora.backbones.vit import Backbone, Weights
from grlora.config import Config, Positive, Section, setting
from grlora.projectors import Sharing

TARGETS = ("query", "key", "value", "proj", "fc1", "fc2")


class LoraSettings(Section):
    prefix = "lora"

    rank: int = setting(10, "The rank r.", ge=1, le=4096)
    alpha: Positive | None = setting(None, "The update is scaled by alpha / r; null makes that 1.")
    targets: list[Literal["query", "key", "value", "proj", "fc1", "fc2"]] = setting(
        ["key", "value"],
        "The adapted weights: attention's `query`, `key`, `value` and `proj`, and the MLP's `fc1` and `fc2`.",
        min_length=1,
    )

    @field_validator("targets")
    @classmethod
    def _in_weight_order(cls, targets: list[str]) -> list[str]:
        return [name for name in TARGETS if name in targets]


class Lora:
    """The branches of each adapted site.

    Args:
        weights: The shared weight W that the task starts from.
        sharings: For each site, how a projector divides its updates. A site that has none shares them whole.
        recycles: Whether what the projector keeps out is trained as the task's own module, or else discarded.
        random: Draws the starting A.
    """

    def __init__(
        self,
        config: Config,
        backbone: Backbone,
        weights: Weights,
        random: np.random.Generator,
        sharings: Mapping[str, Sharing] | None = None,
        recycles: bool = False,
    ) -> None:
        settings = config.of(LoraSettings)
        scale = (settings.alpha or settings.rank) / settings.rank
        self.sites = {
            site: Branches(
                config, weights[site][:, parts], settings.rank, scale, (sharings or {}).get(site), recycles, random
            )
            for site, parts in backbone.targets.items()
        }

    def learned(self, trains_a: bool = True) -> dict[str, Learned]:
        sites = self.sites.items()
        return {
            site_name(site, name): each for site, branches in sites for name, each in branches.learned(trains_a).items()
        }

    def _update(self, part: Callable[[Branches], LowRank | None]) -> Update:
        return Update({site: found for site, branches in self.sites.items() if (found := part(branches))})

    def shared(self) -> Update:
        """BA, which is merged into W at the end of the task."""
        return self._update(Branches.shared)

    def whole(self) -> Update:
        """(B + B̂)(A + Â), under which the task is trained."""
        return self._update(Branches.whole)

    def module(self) -> Update:
        """The whole less the shared part."""
        return self._update(Branches.module)

    def relaxed(self) -> Update:
        """IRGP's W·V(S − I)Vᵀ."""
        return self._update(Branches.relaxed)
