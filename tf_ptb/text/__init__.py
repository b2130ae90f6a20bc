"""Converts text to token ids and back: file I/O, tokenizers, vocabulary, corpus splits and batches."""
