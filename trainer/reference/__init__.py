"""`tokenreel train`: a small, complete example of training from a Loader."""
