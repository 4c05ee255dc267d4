"""Turns records into tokens, and tokens into shards."""
