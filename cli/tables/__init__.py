"""The printed form of each result type."""
