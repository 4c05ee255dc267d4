"""Datasets and inputs in buckets: copying them, and reading them through a cache."""
