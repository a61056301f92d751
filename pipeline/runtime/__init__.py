"""Loads and runs a bundle. This package imports none of the build-time code."""
