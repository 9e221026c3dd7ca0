"""Exported detectors. Loading and using one needs no store, Prefect or Dask."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
