"""From a ViT's features to labels: heads, and routers among the tasks' modules. None of it changes the backbone."""

from grlora.heads.base import COSINE_SCALE, Head, Memory, Router, cosine_logits
from grlora.heads.statistics import ClassStatistics

__all__ = ["COSINE_SCALE", "ClassStatistics", "Head", "Memory", "Router", "cosine_logits"]
