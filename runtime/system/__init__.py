"""Facts about this machine, and diagnostics."""
