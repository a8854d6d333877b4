"""Hold a small net's layer to the space outside its frozen inputs, at little cost for each step."""

from typing import Any

import torch
from torch import Tensor

from grlora import subspace
from grlora.models.small_nets import Layer
from grlora.projectors.relaxation import Relaxation


class _ProjectedLinear(torch.autograd.Function):
    """x(W + W·V(S − I)Vᵀ)ᵀ. Projecting the few rows of x costs less than projecting W's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, frozen: Tensor, *relaxed: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, frozen, *relaxed)
        y = x @ weight.T
        if relaxed:
            offset, basis, image = relaxed
            ctx.coordinates = x @ basis
            y.addmm_(ctx.coordinates @ offset.T, image.T)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, frozen, *relaxed = ctx.saved_tensors
        dx = dy @ weight if ctx.needs_input_grad[0] else None
        dweight = dy.T @ subspace.outside(frozen, x)
        if not relaxed:
            return dx, dweight, None
        offset, basis, image = relaxed
        pulled = dy @ image
        if dx is not None:
            dx.addmm_(pulled @ offset, basis.T)
        return dx, dweight, None, pulled.T @ ctx.coordinates, None, None


class Constraint:
    """A layer's `override` while it learns a task: its weight gets no gradient inside `frozen`."""

    def __init__(self, layer: Layer, frozen: Tensor) -> None:
        self.layer, self.frozen = layer, frozen
        self.relaxations: list[Relaxation] = []

    @property
    def relaxed(self) -> list[Relaxation]:
        return [relaxation for relaxation in self.relaxations if len(relaxation)]

    def project(self, update: Tensor) -> Tensor:
        return subspace.outside(self.frozen, update)

    def joined(self) -> tuple[Tensor, ...]:
        """S − I, V and W·V over all the relaxations; nothing if no direction is relaxed."""
        parts = [(part.offset, part.basis, part.image) for part in self.relaxed]
        if len(parts) < 2:
            return parts[0] if parts else ()
        offsets, bases, images = zip(*parts, strict=True)
        return torch.block_diag(*offsets), torch.cat(bases, dim=1), torch.cat(images, dim=1)

    def with_relaxations(self, weight: Tensor) -> Tensor:
        for relaxation in self.relaxed:
            weight = torch.addmm(weight, *relaxation.factors())
        return weight

    def __call__(self, inputs: Tensor) -> Tensor:
        if not self.layer.kernel:
            return _ProjectedLinear.apply(inputs, self.layer.weight, self.frozen, *self.joined())
        # A convolution has more patches than filters, so here the gradient is the cheaper one to project.
        weight = self.layer.weight.view_as(self.layer.weight)
        if torch.is_grad_enabled():
            weight.register_hook(self.project)
        return self.layer.output(inputs, self.with_relaxations(weight))
