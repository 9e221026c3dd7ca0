"""Networks that turn images into embeddings. `options`, `sources` and `resolved` do not import torch."""
