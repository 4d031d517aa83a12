"""Latency, memory and energy measurements for `bench`."""
