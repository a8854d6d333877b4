"""An optimiser whose updates can be projected, and whose tensors can be replaced as they grow."""

import torch

from grlora.config.schema import Train
from grlora.methods.base import Learned


class ProjectedOptimizer:
    def __init__(
        self, learned: dict[str, Learned], settings: Train, previous: "ProjectedOptimizer | None" = None
    ) -> None:
        self.tensors = [each.tensor for each in learned.values()]
        self.projected = [(each.tensor, each.project) for each in learned.values() if each.project]
        by_rates: dict[tuple[float, float], list[torch.Tensor]] = {}
        for each in learned.values():
            by_rates.setdefault((each.lr, each.penalty), []).append(each.tensor)
        # Coupled weight decay of 2β is exactly the gradient of β‖·‖².
        groups = [
            {"params": tensors, "base_lr": lr, "weight_decay": 2 * penalty}
            for (lr, penalty), tensors in by_rates.items()
        ]
        self.inner: torch.optim.Optimizer = (
            torch.optim.Adam(groups, fused=True)
            if settings.optimizer == "adam"
            else torch.optim.SGD(groups, momentum=settings.momentum)
        )
        if previous is not None:
            state = previous.inner.state
            self.inner.state.update({tensor: state[tensor] for tensor in self.tensors if tensor in state})

    def step(self, lr_factor: float) -> None:
        """Apply the gradients, and clear them."""
        for group in self.inner.param_groups:
            group["lr"] = group["base_lr"] * lr_factor
        before = [tensor.detach().clone() for tensor, _ in self.projected]
        for tensor, _ in self.projected:
            tensor.detach().zero_()  # So that the step leaves the bare update there, with no rounding.
        self.inner.step()
        for (tensor, project), old in zip(self.projected, before, strict=True):
            torch.add(old, project(tensor.detach()), out=tensor.detach())
        for tensor in self.tensors:
            tensor.grad = None
