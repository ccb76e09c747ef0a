"""Prune a PyTorch model, save it smaller and run it faster on an ordinary CPU.

`__init__.pyi` lists the public names. Each is imported on first use, so that `import sparseframe` imports no torch.
"""

import lazy_loader

__version__ = "0.1.0"

__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name not in ("asp", "testing")]
