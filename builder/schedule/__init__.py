"""Cuts inputs into units, runs them on workers, and commits them in order."""
