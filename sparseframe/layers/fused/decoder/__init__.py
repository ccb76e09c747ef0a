"""Runs a language model's whole forward pass, with its cache of keys and values, in one call of the kernels.

A prompt goes through the tiles of the fused stack. A few tokens lie in rows instead, and go through the layers' own
kernels, whose launches are recorded once and then replayed without Python.
"""
