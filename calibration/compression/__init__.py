"""Compression of a search graph by channel pruning and low-rank factorization, without labels or training."""
