"""Commands that measure accuracy and speed, one module for each."""
