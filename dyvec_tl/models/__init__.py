"""Everything that knows a model's class. No other package imports TransformerLens."""

import lazy_loader

# Each name is imported on first use, so that the table of sites can be read without torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
