"""Chat templates, tokenization and detokenization."""
