"""The HTML report of `compile`."""
