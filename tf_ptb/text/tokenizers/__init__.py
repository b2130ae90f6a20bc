"""Text normalization and the word and subword tokenizers."""
