"""What a loader asks of its data, and the sources for our own datasets and streams."""
