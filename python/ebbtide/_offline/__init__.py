"""Answers from shapes alone: tracing, and the search for the largest batch."""
