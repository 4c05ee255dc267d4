"""What both ends of a connection share: messages, errors, channels and serving."""
