"""Tasks, data files, metrics, the quality gate and latency."""
