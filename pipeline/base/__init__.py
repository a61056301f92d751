"""Errors, files, logging, dtypes and sizes. Everything else builds on these."""
