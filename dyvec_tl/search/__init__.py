"""Searches for the mask, the protocol for writing another, and the settings of a fit."""

import lazy_loader

# Each name is imported on first use, so that the settings can be read without torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
