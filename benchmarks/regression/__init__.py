"""Baselines, references and results of `verify`."""
