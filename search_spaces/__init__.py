"""The built-in studies' search spaces, as YAML."""
