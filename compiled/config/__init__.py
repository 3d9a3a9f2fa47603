"""The config file, its routines and its tuning entries."""

from compiled.config.file import Cache, Config, Limits, catalogue, load

__all__ = ["Cache", "Config", "Limits", "catalogue", "load"]
