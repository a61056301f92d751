"""A built engine on disk: its manifest, plan and report, and how it is published."""
