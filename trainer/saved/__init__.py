"""Finds a loader's state in the files that trainers save, and puts an amended one back."""
