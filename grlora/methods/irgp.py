"""Iterative Relaxing Gradient Projection, and its expanding variant."""

from torch import Tensor

from grlora import distributed, subspace
from grlora.config import Config
from grlora.data.stream import Task
from grlora.methods.gpm import Gpm
from grlora.projectors.base import epsilons
from grlora.projectors.relaxation import SEARCH_KEYS, Relaxation

SHARE_BATCHES = 16


class Irgp(Gpm):
    """Algorithm 2: after each epoch, relax the frozen directions near the gradient, until none is left."""

    @classmethod
    def reads(cls, config: Config) -> set[str]:
        keys = super().reads(config) | SEARCH_KEYS | {"projector.beta"}
        return keys if config.model.name == "mlp" else keys | {"projector.zeta_conv"}

    def begin_task(self, task: Task) -> None:
        super().begin_task(task)
        self.is_searching = task.index > 0
        for constraint, frozen in zip(self.constraints, self.frozen, strict=True):
            constraint.relaxations = [Relaxation(constraint.layer.weight, frozen)]

    def search_gradients(self, task: Task, *draw: int) -> tuple[Tensor, ...]:
        random = task.random(self.config.seed, "search", *draw)
        return self.gradients(*task.train.sample(self.config.projector.search_images, random))

    def between_epochs(self, task: Task, epoch: int) -> bool:
        if not self.is_searching:
            return False
        settings = self.config.projector
        shares = epsilons(settings, len(self.layers), task.index)
        found = []
        for constraint, gradient, share in zip(
            self.constraints, self.search_gradients(task, epoch), shares, strict=True
        ):
            zeta = (constraint.layer.kernel and settings.zeta_conv) or settings.zeta
            found.append(constraint.relaxations[0].search(gradient, settings.search_energy or share, zeta))
        self.is_searching = any(found)
        return self.is_searching


class IrgpExp(Irgp):
    """Each task keeps its V and S, with no penalty, and uses them at test time."""

    keeps_relaxations = True

    @classmethod
    def reads(cls, config: Config) -> set[str]:
        if config.projector.relax_by == "zeta":
            return super().reads(config) - {"projector.beta"} | {"projector.relax_by"}
        return Gpm.reads(config) | {"projector.relax_by", "projector.share", "projector.search_images"}

    def begin_task(self, task: Task) -> None:
        super().begin_task(task)
        if task.index and self.config.projector.relax_by == "share":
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
        share = self.config.projector.share
        return [
            frozen @ subspace.eigen(energy)[1][:, : round(share * len(energy))].float()
            for energy, frozen in zip(energies, self.frozen, strict=True)
        ]
