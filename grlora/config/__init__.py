"""How settings are declared, those that every run has, and the files that hold settings."""

from grlora.config.config import Config
from grlora.config.section import Count, Positive, Section, Share, Weight, When, flatten, setting

__all__ = ["Config", "Count", "Positive", "Section", "Share", "Weight", "When", "flatten", "setting"]
