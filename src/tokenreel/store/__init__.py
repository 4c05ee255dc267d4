"""The only code that knows how a dataset lies on disk. docs/format.md specifies it."""
