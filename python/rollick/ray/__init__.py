"""A pool of engines in Ray actors. It needs Ray and NumPy 2.1 or later."""

from ._pool import EnginePool

__all__ = ["EnginePool"]
