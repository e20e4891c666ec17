"""Digests of code, values and datasets, under which derived data is stored."""
