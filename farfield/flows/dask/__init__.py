"""The Dask cluster that runs the tasks of steps."""
