"""Trains the kept weights of a pruned model to do what the dense model does."""
