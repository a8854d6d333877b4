"""Saved models: their files, and predictions from them."""
