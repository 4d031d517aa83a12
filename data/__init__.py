"""Sequences, annotation files, dataset formats, augmentation and synthetic video."""
