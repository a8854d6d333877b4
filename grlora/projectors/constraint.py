"""Hold a small net's layer to the space outside its frozen inputs, at little cost for each step."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from grlora.backbones.small_nets import Layer
from grlora.projectors.relaxation import Relaxation


class _ProjectedLinear(torch.autograd.Function):
    """x(W + W·V(S − I)Vᵀ)ᵀ. Projecting the few rows of x costs less than projecting W's gradient."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, projected: Tensor, relaxed: list[Relaxation], *offsets: Tensor
    ) -> Tensor:
        ctx.save_for_backward(projected, weight)
        ctx.relaxed = [(part, x @ part.basis) for part in relaxed]
        y = x.mm(weight.t())
        for part, coordinates in ctx.relaxed:
            y.addmm_(coordinates @ part.offset.T, part.image.T)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        projected, weight = ctx.saved_tensors
        dx = dy.mm(weight) if ctx.needs_input_grad[0] else None
        doffsets = []
        for part, coordinates in ctx.relaxed:
            pulled = dy @ part.image
            doffsets.append(pulled.T @ coordinates)
            if dx is not None:
                dx.addmm_(pulled @ part.offset, part.basis.T)
        return dx, dy.t().mm(projected), None, None, *doffsets


class Constraint:
    """A layer's `override` while it learns a task: `project` is applied to the rows of its weight's gradient."""

    def __init__(self, layer: Layer, project: Callable[[Tensor], Tensor]) -> None:
        self.layer, self.project = layer, project
        self.relaxations: list[Relaxation] = []
        self.projected: Tensor | None = None  # The next call's inputs, if they have been projected already.

    @property
    def relaxed(self) -> list[Relaxation]:
        return [relaxation for relaxation in self.relaxations if len(relaxation)]

    def with_relaxations(self, weight: Tensor) -> Tensor:
        for relaxation in self.relaxed:
            weight = torch.addmm(weight, *relaxation.factors())
        return weight

    def __call__(self, inputs: Tensor) -> Tensor:
        layer, relaxed = self.layer, self.relaxed
        projected, self.projected = self.projected, None
        if not layer.kernel:
            projected = self.project(inputs.detach()) if projected is None else projected
            return _ProjectedLinear.apply(inputs, layer.weight, projected, relaxed, *[part.offset for part in relaxed])
        # A convolution has more patches than filters, so here the gradient is the cheaper one to project.
        weight = layer.weight.view_as(layer.weight)
        if torch.is_grad_enabled():
            weight.register_hook(self.project)
        return layer.output(inputs, self.with_relaxations(weight))
