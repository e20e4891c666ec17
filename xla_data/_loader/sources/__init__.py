"""Where a loader's tasks come from: a plan, a sampler, a stream, or anyone's iterable."""
