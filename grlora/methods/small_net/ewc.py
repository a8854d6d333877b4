"""Elastic Weight Consolidation (Kirkpatrick et al., 2017)."""

import torch
from torch import Tensor

from grlora.backbones import Tensors
from grlora.backbones.small_nets import Layer
from grlora.config import Config, Count, Section, Weight, setting
from grlora.data.stream import Task, TaskInfo
from grlora.methods.base import Outcome
from grlora.methods.small_net.base import SmallNetMethod

FISHER_BATCH = 64


def _squared_gradients(layer: Layer, inputs: Tensor, pulls: Tensor) -> Tensor:
    """The sum over images of each one's squared weight gradient, given the gradient at the layer's output."""
    if not layer.kernel:
        return pulls.square().T @ inputs.square()
    return (pulls.flatten(2) @ layer.rows(inputs).unflatten(0, (len(inputs), -1))).square().sum(dim=0)


class Ewc(SmallNetMethod):
    """The loss gains λ/2 · Σ F (θ − θ*)², with θ* the weights before this task and F summed over the earlier ones.

    That is Huszár's form (2018). A penalty for each task, as first published, counts the early ones repeatedly.
    """

    replaced = (*SmallNetMethod.replaced, "fisher.")

    class Settings(Section):
        prefix = "ewc"

        weight: Weight = setting(10.0, "λ, the weight of EWC's penalty.", stage="second")
        images: Count = setting(1000, "Images behind each task's Fisher information.")

    def __init__(self, config: Config, device: torch.device) -> None:
        super().__init__(config, device)
        self.sums: Tensors = {}

    def begin_task(self, task: Task) -> None:
        super().begin_task(task)
        self.layers = self.shared_layers(task)
        self.anchors = [layer.weight.detach().clone() for layer in self.layers]

    @torch.no_grad()
    def adjust_gradients(self) -> None:
        for index, layer in enumerate(self.layers if self.sums else ()):
            assert layer.weight.grad is not None
            moved = layer.weight - self.anchors[index]
            layer.weight.grad.addcmul_(self.sums[f"fisher.{index}"], moved, value=self.config.of(Ewc.Settings).weight)

    def fisher(self, task: Task) -> list[Tensor]:
        """Each layer's diagonal Fisher information, with the expectation over labels taken exactly."""
        images, _ = task.train.sample(self.config.of(Ewc.Settings).images, task.random(self.config.seed, "fisher"))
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
        added = {f"fisher.{index}": fisher for index, fisher in enumerate(self.fisher(task))}
        record = {name: tensor + self.sums.get(name, 0) for name, tensor in added.items()}
        return Outcome(record | super().end_task(task).record, {})

    def absorb(self, task: TaskInfo, record: Tensors) -> None:
        super().absorb(task, record)
        self.sums = {name: tensor for name, tensor in record.items() if name.startswith("fisher.")}
