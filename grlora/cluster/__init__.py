"""Run trainings on Ray. Importing this package imports no Ray: `session` must set it up first."""
