"""Finds input files, and reads records from them."""
