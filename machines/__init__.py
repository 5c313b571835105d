"""The backends that provide machines for boxes, and all that they build and cache."""
