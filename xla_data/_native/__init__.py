"""The C++ core: kernels for records and for images. `_core.pyi` describes its calls."""
