"""Figures, tables, the trace viewer, and executing and building the book."""
