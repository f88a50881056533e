"""Compares a run with the live model and optimizer that it stands for. Nothing here knows a framework."""
