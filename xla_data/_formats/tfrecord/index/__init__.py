"""Where the records of each file start: finding that out, and keeping it between runs."""
