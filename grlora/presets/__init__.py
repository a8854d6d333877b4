"""Presets: named sets of settings, as YAML."""
