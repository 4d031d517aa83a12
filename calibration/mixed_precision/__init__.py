"""Selection of the layers that remain in floating point."""
