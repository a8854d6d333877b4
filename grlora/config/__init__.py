"""The settings schema, and the files that hold settings."""

from grlora.config.schema import FIELDS, HEAD_KEYS, Config, keys_of

__all__ = ["FIELDS", "HEAD_KEYS", "Config", "keys_of"]
