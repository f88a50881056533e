"""Traces functions with JAX, and writes them as the JSON of converters/jaxpr/program.h."""
