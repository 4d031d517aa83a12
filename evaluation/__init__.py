"""Metrics, segments, paired comparison and the acceptance rule."""
