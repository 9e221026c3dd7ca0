"""Networks that turn images into embeddings. Only `options` may be imported without torch."""
