"""Turns YAML into frozen, typed models. Every mistake carries its file, line and key."""
