"""The steps: plain functions from stored artifacts to stored artifacts. `pipeline.table` lists them."""
