"""Studies: many runs under Ray Tune, recorded in one folder."""
