"""The TFRecord format: framing, features, parsing, indexes and writing."""
