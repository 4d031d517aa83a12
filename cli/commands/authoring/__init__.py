"""Commands that make a bundle or a checkpoint, one module for each."""
