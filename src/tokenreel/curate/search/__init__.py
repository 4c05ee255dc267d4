"""Finds text in token shards, with no index."""
