"""The finished vector: what it holds and does, its file, its notebook view and the hub."""

from dyvec_tl.vector.core import DyVec, load_vector

__all__ = ["DyVec", "load_vector"]
