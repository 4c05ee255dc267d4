"""Looks into a built dataset and makes others from it: `query`, `select` and `search`."""
