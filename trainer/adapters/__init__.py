"""Frameworks shard, skip and read ahead by themselves. These leave all that to a Loader."""
