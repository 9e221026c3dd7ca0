"""From files to embeddings: data sets, decoding, backbones and extraction."""
