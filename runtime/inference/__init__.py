"""Loaded networks, output validation, variant selection and the cache."""
