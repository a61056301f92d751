"""Hands a built bundle to a server."""
