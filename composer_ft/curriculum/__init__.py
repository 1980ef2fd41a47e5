"""Training through several datasets, from one YAML file."""
