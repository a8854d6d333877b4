"""One question per script."""
