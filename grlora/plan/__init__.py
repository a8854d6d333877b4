"""From what a user asks for to a checked config, and to the identity of the run that it makes."""

from grlora.plan.catalogue import Catalogue, config_from
from grlora.plan.checks import check, data_summary, input_digests, plugin_digests
from grlora.plan.identity import (
    LOCATING,
    continued_precision,
    head_identity,
    require_alike,
    require_same,
    require_same_code,
    training_identity,
)
from grlora.plan.resolution import absolute_paths, default_preset, require_read, resolve, single_config, with_validation

__all__ = [
    "LOCATING",
    "Catalogue",
    "absolute_paths",
    "check",
    "config_from",
    "continued_precision",
    "data_summary",
    "default_preset",
    "head_identity",
    "input_digests",
    "plugin_digests",
    "require_alike",
    "require_read",
    "require_same",
    "require_same_code",
    "resolve",
    "single_config",
    "training_identity",
    "with_validation",
]
