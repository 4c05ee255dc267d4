"""Questions about a run: what a step holds, where a document is, and what will be read."""
