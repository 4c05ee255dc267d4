"""From selected rows to their tokens, and from those to a model's inputs."""
