"""Which row comes where: integer arithmetic, no I/O."""
