"""One quantizer for each backend."""
