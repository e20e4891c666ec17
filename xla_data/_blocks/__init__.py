"""What all file formats share: stored indexes, block tables, fetching and caching."""
