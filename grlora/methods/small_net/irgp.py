"""Iterative Relaxing Gradient Projection, and its expanding variant."""

from typing import ClassVar, Literal

from torch import Tensor

from grlora.config import Section, Share, When, setting
from grlora.data.stream import Task
from grlora.methods.small_net.gpm import Gpm
from grlora.projectors import subspace
from grlora.projectors.base import Energy, epsilons
from grlora.projectors.relaxation import Penalty, Relaxation, Search
from grlora.runtime import distributed

SHARE_BATCHES = 16
_BY_ZETA = When("projector.relax_by=zeta", lambda values: values["projector.relax_by"] == "zeta")


class Convolutions(Section):
    prefix, stage = "projector", "second"

    zeta_conv: Share | None = setting(
        None,
        "ζ for convolutions; null is `projector.zeta`.",
        when=When("a convolutional model.name", lambda values: values["model.name"] != "mlp"),
    )


class Expansion(Section):
    prefix, stage = "projector", "second"

    relax_by: Literal["share", "zeta"] = setting("share", "How `irgp-exp` chooses its directions.")
    share: Share = setting(
        0.5,
        "The share of the frozen space that `irgp-exp` relaxes.",
        when=When("projector.relax_by=share", lambda values: not _BY_ZETA.holds(values)),
    )


class Irgp(Gpm):
    """Algorithm 2: after each epoch, relax the frozen directions near the gradient, until none is left."""

    search, penalty, convolutions = Search, Penalty, Convolutions

    def begin_task(self, task: Task) -> None:
        super().begin_task(task)
        self.is_searching = task.index > 0
        for constraint, frozen in zip(self.constraints, self.frozen, strict=True):
            constraint.relaxations = [Relaxation(constraint.layer.weight, frozen)]

    def search_gradients(self, task: Task, *draw: int) -> tuple[Tensor, ...]:
        random = task.random(self.config.seed, "search", *draw)
        return self.gradients(*task.train.sample(self.config.of(Search).search_images, random))

    def between_epochs(self, task: Task, epoch: int) -> bool:
        if not self.is_searching:
            return False
        settings = self.config.of(Search)
        shares = epsilons(self.config.of(Energy), len(self.layers), task.index)
        found = []
        for constraint, gradient, share in zip(
            self.constraints, self.search_gradients(task, epoch), shares, strict=True
        ):
            zeta = (constraint.layer.kernel and self.config.of(Convolutions).zeta_conv) or settings.zeta
            found.append(constraint.relaxations[0].search(gradient, settings.search_energy or share, zeta))
        self.is_searching = any(found)
        return self.is_searching


class IrgpExp(Irgp):
    """Each task keeps its V and S, with no penalty, and uses them at test time."""

    keeps_relaxations = True
    expansion = Expansion
    ignores: ClassVar = {"projector.beta"}
    only_when: ClassVar = dict.fromkeys(["projector.zeta", "projector.zeta_conv", "projector.search_energy"], _BY_ZETA)

    def begin_task(self, task: Task) -> None:
        super().begin_task(task)
        if task.index and self.config.of(Expansion).relax_by == "share":
            self.is_searching = False
            for constraint, directions in zip(
                self.constraints, distributed.from_first(lambda: self._busiest(task), self.device), strict=True
            ):
                constraint.relaxations[0].grow(directions)

    def _busiest(self, task: Task) -> list[Tensor]:
        """For each layer, the given share of U with the most gradient energy, summed over batches."""
        energies = [frozen.new_zeros(frozen.shape[1], frozen.shape[1]) for frozen in self.frozen]
        for batch in range(SHARE_BATCHES):
            for energy, frozen, gradient in zip(energies, self.frozen, self.search_gradients(task, batch), strict=True):
                inside = gradient @ frozen
                energy += inside.T @ inside
        share = self.config.of(Expansion).share
        return [
            frozen @ subspace.eigen(energy)[1][:, : round(share * len(energy))].float()
            for energy, frozen in zip(energies, self.frozen, strict=True)
        ]
