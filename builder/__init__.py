"""Inputs to tokens to shards, and the service that does it for others."""
