"""Reading data sets, on disk or in a bucket.

`reader.read_dataset` turns any image set into a `Listing`. A format only yields raw entries:

- `trees` and `label_files`: folders, zips and tars
- `tables`, `text_tables`, `lists` and `parquet`: anything with columns
- `pixel_arrays`: raw pixels

`labels`, `selection` and `checks` then apply to all formats alike, and `decoding` turns a row into an image.
`precomputed` reads embeddings that were computed elsewhere.
"""
