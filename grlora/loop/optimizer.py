"""An optimiser whose updates can be projected, and whose tensors can be replaced as they grow."""

from typing import Any

import torch

from grlora.config.core import Train
from grlora.methods.base import Learned


class ProjectedOptimizer:
    def __init__(
        self, learned: dict[str, Learned], settings: Train, previous: "ProjectedOptimizer | None" = None
    ) -> None:
        self.tensors = [each.tensor for each in learned.values()]
        self.projected = [(each.tensor, each.project) for each in learned.values() if each.project]
        # A projected tensor is zero during the step, where weight decay would find nothing to shrink.
        coupled = 0.0 if settings.optimizer == "adamw" else settings.weight_decay
        pulls = [(each.tensor, coupled + (2 * each.penalty if each.project else 0)) for each in learned.values()]
        self.pulled = [(tensor, pull) for tensor, pull in pulls if pull]
        self.decay = settings.weight_decay - coupled
        self.learned = list(learned.values())
        by_rates: dict[tuple[float, float], list[torch.Tensor]] = {}
        for each in learned.values():
            by_rates.setdefault((each.lr, 0.0 if each.project else each.penalty), []).append(each.tensor)
        # Coupled weight decay of 2β is exactly the gradient of β‖·‖².
        self.groups: list[dict[str, Any]] = [
            {"params": tensors, "base_lr": lr, "weight_decay": 2 * penalty}
            for (lr, penalty), tensors in by_rates.items()
        ]
        self.inner: torch.optim.Optimizer | None = None
        if settings.optimizer != "sgd":
            self.inner = torch.optim.Adam(self.groups, fused=True)
        elif settings.momentum:
            self.inner = torch.optim.SGD(self.groups, momentum=settings.momentum)
        if self.inner and previous and previous.inner:
            state = previous.inner.state
            self.inner.state.update({tensor: state[tensor] for tensor in self.tensors if tensor in state})

    @torch.no_grad()
    def step(self, lr_factor: float) -> None:
        """Apply the gradients, and clear them."""
        for group in self.groups:
            group["lr"] = group["base_lr"] * lr_factor
        for tensor, pull in self.pulled:
            assert tensor.grad is not None
            tensor.grad.add_(tensor, alpha=pull)
        shrinkage = [each.tensor * (each.lr * lr_factor * self.decay) for each in self.learned] if self.decay else []
        before = [tensor.clone() for tensor, _ in self.projected]
        for tensor, _ in self.projected:
            tensor.zero_()  # So that the step leaves the bare update there, with no rounding.
        if self.inner:
            self.inner.step()
        else:
            self._descend()
        if shrinkage:  # AdamW's decay is part of the update, so it is projected with the rest.
            torch._foreach_sub_(self.tensors, shrinkage)
        for (tensor, project), old in zip(self.projected, before, strict=True):
            torch.add(old, project(tensor), out=tensor)
        for tensor in self.tensors:
            tensor.grad = None

    def _descend(self) -> None:
        """Plain SGD. On a small net, torch.optim's bookkeeping would be a fifth of the step."""
        for group in self.groups:
            tensors, lr = group["params"], group["lr"]
            if group["weight_decay"]:
                torch._foreach_mul_(tensors, 1 - lr * group["weight_decay"])
            torch._foreach_add_(tensors, [tensor.grad for tensor in tensors], alpha=-lr)
