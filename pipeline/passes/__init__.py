"""Transformations and analyses of the graph. Each runs on what either front end made."""
