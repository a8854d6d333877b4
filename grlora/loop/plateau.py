"""Lower the rate when the validation loss stalls, stop when it is too low, and keep the best weights."""

import math

import torch

from grlora.data.images import Images
from grlora.methods.base import Method
from grlora.runtime import distributed


class Plateau:
    def __init__(self, method: Method, val: Images) -> None:
        self.method, self.val, self.settings = method, val, method.config.train
        self.lr_factor = 1.0
        self._best_loss, self._patience = math.inf, self.settings.patience
        self._best: dict[str, torch.Tensor] = {}

    @torch.no_grad()
    def should_stop(self) -> bool:
        """Call after each epoch."""
        total = torch.zeros((), device=self.method.device)
        for inputs, labels in self.val.shard(self.method.config.eval.batch_size):
            total += self.method.validation_loss(inputs, labels) * len(labels)
        loss = float(distributed.total(total))
        self._patience -= 1
        if loss < self._best_loss:
            self._best_loss, self._patience = loss, self.settings.patience
            self._best = {name: each.tensor.clone() for name, each in self.method.learned().items()}
        elif not self._patience:
            self.lr_factor /= self.settings.lr_divisor
            self._patience = self.settings.patience
        return self.lr_factor < 1 and self.lr_factor * self.settings.lr < self.settings.min_lr

    @torch.no_grad()
    def restore_best(self) -> None:
        """Scale matrices that have grown since then go back to S = I in their new part."""
        for name, each in self.method.learned().items():
            each.tensor.zero_()
            if (best := self._best.get(name)) is not None:
                each.tensor[tuple(map(slice, best.shape))] = best
