"""A bundle's manifest, tracking settings, reader and migrations."""
