"""The export to llama.cpp's format."""
