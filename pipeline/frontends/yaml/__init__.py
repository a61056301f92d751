"""Builds the graph from a config's `ops` and its weights file."""
