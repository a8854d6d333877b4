"""Elastic Weight Consolidation (Kirkpatrick et al., 2017)."""

import torch
from torch import Tensor

from grlora.config import Config, keys_of
from grlora.data.stream import Task, TaskInfo
from grlora.methods.base import Outcome
from grlora.methods.small_net import SmallNetMethod
from grlora.models import Tensors
from grlora.models.small_nets import Layer

FISHER_BATCH = 64


def _squared_gradients(layer: Layer, inputs: Tensor, pulls: Tensor) -> Tensor:
    """The sum over images of each one's squared weight gradient, given the gradient at the layer's output."""
    if not layer.kernel:
        return pulls.square().T @ inputs.square()
    return (pulls.flatten(2) @ layer.rows(inputs).unflatten(0, (len(inputs), -1))).square().sum(dim=0)


class Ewc(SmallNetMethod):
    """Each earlier task t adds λ/2 · Σ F_t (θ − θ_t)² to the loss.

    The sum of those parabolas is one parabola, so only ΣF_t and ΣF_t·θ_t are kept.
    """

    replaced = (*SmallNetMethod.replaced, "ewc.")

    def __init__(self, config: Config, device: torch.device) -> None:
        super().__init__(config, device)
        self.sums: Tensors = {}

    @classmethod
    def reads(cls, config: Config) -> set[str]:
        return super().reads(config) | keys_of("ewc")

    def begin_task(self, task: Task) -> None:
        super().begin_task(task)
        self.layers = self.shared_layers(task)

    @torch.no_grad()
    def adjust_gradients(self) -> None:
        strength = self.config.ewc.weight
        for index, layer in enumerate(self.layers if self.sums else ()):
            assert layer.weight.grad is not None
            layer.weight.grad.addcmul_(self.sums[f"ewc.fisher.{index}"], layer.weight, value=strength)
            layer.weight.grad.sub_(self.sums[f"ewc.anchor.{index}"], alpha=strength)

    def fisher(self, task: Task) -> list[Tensor]:
        """Each layer's diagonal Fisher information, with the expectation over labels taken exactly."""
        images, _ = task.train.sample(self.config.ewc.images, task.random(self.config.seed, "fisher"))
        sums = [torch.zeros_like(layer.weight) for layer in self.layers]
        with self.watching(self.layers) as seen:
            for inputs in images.tensor_split(-(-len(images) // FISHER_BATCH)):
                log_probabilities = self.active(inputs).log_softmax(dim=1)
                outputs = [seen[layer][1] for layer in self.layers]
                for column in log_probabilities.T:
                    pulls = torch.autograd.grad(column, outputs, (column.detach() / 2).exp(), retain_graph=True)
                    for total, layer, pull in zip(sums, self.layers, pulls, strict=True):
                        total += _squared_gradients(layer, seen[layer][0].detach(), pull)
        return [total / len(images) for total in sums]

    def end_task(self, task: Task) -> Outcome:
        added = {}
        for index, (layer, fisher) in enumerate(zip(self.layers, self.fisher(task), strict=True)):
            added |= {f"ewc.fisher.{index}": fisher, f"ewc.anchor.{index}": fisher * layer.weight.detach()}
        record = {name: tensor + self.sums.get(name, 0) for name, tensor in added.items()}
        return Outcome(record | super().end_task(task).record, {})

    def absorb(self, task: TaskInfo, record: Tensors) -> None:
        super().absorb(task, record)
        self.sums = {name: tensor for name, tensor in record.items() if name.startswith("ewc.")}
