"""All that knows JAX's internals: the marker primitive, and how a trace is read."""
