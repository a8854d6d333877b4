"""Trust Region Gradient Projection (Lin, Yang, Fan and Zhang, 2022), and the IRGP paper's TRGP-Reg."""

import torch
from torch import Tensor

from grlora.backbones import Tensors
from grlora.config import Config, Section, Share, setting
from grlora.data.stream import Task, TaskInfo
from grlora.methods.small_net.gpm import Gpm
from grlora.projectors import subspace
from grlora.projectors.relaxation import Penalty, Relaxation
from grlora.runtime import distributed

TRUSTED_TASKS = 2


class Trgp(Gpm):
    """Each layer rescales the spaces of the old tasks that hold most of the new task's gradient."""

    keeps_relaxations = True

    class Trust(Section):
        prefix, stage = "projector", "second"

        trust: Share = setting(0.5, "TRGP trusts an old task whose space holds this share of the gradient's norm.")

    def __init__(self, config: Config, device: torch.device) -> None:
        super().__init__(config, device)
        self.spaces: list[list[Tensor]] = []  # For each task and layer, the columns of U that it used.

    def begin_task(self, task: Task) -> None:
        super().begin_task(task)
        if not task.index:
            return
        for constraint, bases in zip(
            self.constraints, distributed.from_first(lambda: self._trusted(task), self.device), strict=True
        ):
            for basis in bases:
                constraint.relaxations.append(Relaxation(constraint.layer.weight, basis))
                constraint.relaxations[-1].grow(basis)

    def _trusted(self, task: Task) -> list[list[Tensor]]:
        batch = task.train.sample(self.config.train.batch_size, task.random(self.config.seed, "trust"))
        trusted = []
        for layer, gradient in enumerate(self.gradients(*batch)):
            bases = [self.frozen[layer][:, columns[layer]] for columns in self.spaces]
            norms = torch.stack([(gradient @ basis).norm() for basis in bases])
            largest = norms.argsort(descending=True, stable=True)[:TRUSTED_TASKS].tolist()
            trusted.append(
                [bases[old] for old in largest if norms[old] > self.config.of(Trgp.Trust).trust * gradient.norm()]
            )
        return trusted

    def freeze(self, layer: int, rows: Tensor, share: float) -> Tensors:
        """A task's space takes the directions of most energy, whether they are frozen already or new."""
        frozen = self.frozen[layer]
        new_energies, directions = subspace.residual(frozen, rows)
        energies, order = torch.cat([(rows @ frozen).double().square().sum(dim=0), new_energies]).sort(
            descending=True, stable=True
        )
        columns = order[: subspace.fewest(energies, share * energies.sum(), energies.sum())].sort().values
        added = subspace.orthogonalised(directions[:, : int((columns >= frozen.shape[1]).sum())], frozen)
        return {f"frozen.{layer}": added, f"space.{layer}": columns}

    def absorb(self, task: TaskInfo, record: Tensors) -> None:
        super().absorb(task, record)
        self.spaces.append([record[f"space.{layer}"] for layer in range(len(self.frozen))])


class TrgpReg(Trgp):
    """TRGP within a fixed capacity: the scales carry IRGP's penalty and are folded into the weights."""

    keeps_relaxations = False
    penalty = Penalty
