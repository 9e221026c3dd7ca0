"""Exported detectors. Loading and using one needs no store, Prefect or Dask."""

import os

import lazy_loader

# Set before anything imports onnxruntime, which otherwise reports its use. A user's own setting stands.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
