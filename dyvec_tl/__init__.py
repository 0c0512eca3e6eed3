"""DyVec on TransformerLens: from a few examples to a vector that stands in for them."""

import lazy_loader

# The public names are listed in __init__.pyi. Each is imported on first use, so that reading a
# task or asking for help doesn't load torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
