"""Traces the step of an optimizer that we do not know into one function, and a scheduler into a formula."""
