"""Episodic LightningDataModules. An episode is a pure function of (seed, split, index)."""

import lazy_loader

# The names are listed in __init__.pyi. Each is imported on first use, because torch takes seconds.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
