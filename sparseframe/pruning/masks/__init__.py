"""Makes and checks masks: of single tensors, of models and of files."""
