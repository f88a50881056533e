"""Executes the lists of nodes that the library writes, in any array library. The formulas are all in those."""
