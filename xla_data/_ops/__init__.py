"""The dataset contract, and the operations that make one dataset from others."""
