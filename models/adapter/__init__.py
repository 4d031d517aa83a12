"""Running an unmodified custom module behind the interface of the built-in networks."""
