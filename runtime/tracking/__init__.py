"""A track, its local search, and the optional stages."""
