"""Traces the step of an optimizer that we do not know into one function of its weights, gradients and state."""
