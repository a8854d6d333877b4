"""The machine, the workers and the versions that a run has."""
