"""Finds input files and reads them as lines or records."""
