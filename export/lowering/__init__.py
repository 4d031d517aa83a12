"""Backend-specific forms of a graph."""
