"""Image sets as they lie on disk or in a bucket, each read into one `Listing`."""
