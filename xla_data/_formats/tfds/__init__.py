"""Folders that TensorFlow Datasets has prepared, read without TensorFlow."""

from xla_data._formats.tfds.folder import from_tfds

__all__ = ["from_tfds"]
