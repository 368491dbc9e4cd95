"""One file a command. Each parses, makes one call and prints."""
