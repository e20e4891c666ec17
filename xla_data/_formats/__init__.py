"""File formats: one module or folder for each."""
