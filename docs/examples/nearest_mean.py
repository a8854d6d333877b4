"""A head of your own: the nearest class mean, by Euclidean distance.

grlora train --set head.kind=nearest_mean.py:NearestMean
"""

import torch

from grlora.config import Positive, Section, setting
from grlora.heads import Head


class NearestMean(Head):
    needs_covariances = False

    class Settings(Section):
        prefix = "nearest"

        temperature: Positive = setting(1.0, "Divides the distances before the softmax.")

    def fit(self, memory):
        return {"means": memory.statistics.own_means}

    def logits(self, features, fitted):
        return -torch.cdist(features, fitted["means"]) / self.config.nearest.temperature
