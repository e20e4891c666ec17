"""Gives sequences of tokens static shapes, by packing or by bucketing."""
