"""What a build may keep of a dataset that is already there, and how to go on from it."""
