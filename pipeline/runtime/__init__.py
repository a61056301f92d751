"""Loads and runs a bundle. Imports none of the build-time code."""
