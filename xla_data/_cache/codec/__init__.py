"""Samples to and from record payloads, without pickle. docs/formats.md describes the bytes."""
