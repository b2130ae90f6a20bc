"""Argument parsing, help and output formats for the commands."""
