"""An ordinary torch or transformers model as sparseframe sees it: its layers, masks, filters and calls."""
