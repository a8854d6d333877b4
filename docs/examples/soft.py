"""A projector of your own: share each input direction in inverse proportion to how much earlier tasks used it.

grlora train --set projector.kind=soft.py:Soft --set projector.gain=0.5
"""

import torch

from grlora.projectors import Projector, Sharing


class Soft(Projector):
    reads = {"projector.gain"}  # A built-in setting, which studies can vary.
    defaults = {"projector.gain": 1.0}

    def remember(self, layers, memory):
        return {"covariances": layers.covariances().float()}

    def plan(self, layers, memory):
        used = sum(task["covariances"] for task in memory)  # (layers, width, width)
        energies, directions = torch.linalg.eigh(used)
        freedom = 1 / (1 + energies / energies.mean(dim=1, keepdim=True))
        shared = directions @ torch.diag_embed(freedom) @ directions.mT
        return Sharing(inputs=self.settings.gain * shared)
