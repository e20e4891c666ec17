"""Whether the user has started JAX, asked without importing it."""

import sys


def jax_is_running() -> bool:
    """Until then it has no threads, devices or arrays, and may be halfway through its import."""
    # Not `backends_are_initialized`, whose lock is held for as long as a TPU takes to start.
    return bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))


def is_jax_array(value: object) -> bool:
    return jax_is_running() and isinstance(value, sys.modules["jax"].Array)
