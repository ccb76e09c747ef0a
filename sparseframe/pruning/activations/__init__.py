"""`sparsify_activations` and `ActivationSparsifier`."""
