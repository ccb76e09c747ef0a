"""Training that keeps the masks."""
