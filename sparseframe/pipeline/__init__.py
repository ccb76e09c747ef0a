"""Pipelines: steps, their TOML form, and the measurements that are taken around them."""
