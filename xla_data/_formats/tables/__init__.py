"""Formats whose rows have named columns: Parquet, Arrow and JSON Lines. They need pyarrow."""
