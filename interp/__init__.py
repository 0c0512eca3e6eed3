"""Understanding DyVec vectors: analyses, their plots, and ablation studies."""

import lazy_loader

# The public names are listed in __init__.pyi. Each is imported on first use, so that asking for
# help doesn't load torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
