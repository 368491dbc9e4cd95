"""What a GPU kernel is, and how it comes to be used: by its first check, or by a tuning record."""
