"""The command line. It parses arguments and prints. Each module adds its commands to the app."""

from pipeline.cli import authoring, export, running, setup, stages
from pipeline.cli.common import app

__all__ = ["app", "authoring", "export", "running", "setup", "stages"]
