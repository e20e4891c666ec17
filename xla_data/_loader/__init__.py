"""The DataLoader: an ordered, bounded parallel map over the steps of a plan."""
