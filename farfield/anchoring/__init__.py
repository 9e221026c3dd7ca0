"""Anchored networks and Random Anchor Masking (RAM), for any PyTorch training loop."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
