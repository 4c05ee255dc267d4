"""Reads "these ranges of these files, verified", wherever the files are kept."""
