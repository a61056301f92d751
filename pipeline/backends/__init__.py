"""Turns a lowered network into the files that a back end runs."""
