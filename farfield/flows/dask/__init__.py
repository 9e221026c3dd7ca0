"""The Dask cluster that does the fine work of steps."""
