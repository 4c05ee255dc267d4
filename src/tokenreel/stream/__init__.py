"""The pure function from (data, plan, cursor) to rows, for servers and loaders alike."""
