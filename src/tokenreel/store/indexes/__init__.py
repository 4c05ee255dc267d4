"""Tables that a layout derives from a shard's document ends, and keeps in the cache."""
