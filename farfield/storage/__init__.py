"""The store: write-once artifacts named by the hash of their recipe, and catalogs that name them."""
