"""From settings to a plan, and from a plan to the order of its rows. Nothing here reads a token."""
