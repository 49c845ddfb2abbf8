"""Text normalization, tokenization and indexing."""
