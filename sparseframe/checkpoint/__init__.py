"""Checkpoints: a folder with safetensors and a JSON manifest. docs/checkpoints.md gives the format."""
