"""Prefect flows, and the Dask cluster that does their fine work."""

import os

# Set before anything imports prefect. A user's own setting stands.
os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
