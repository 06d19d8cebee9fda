"""The command line. Commands import the API when they run, which keeps `--help` quick."""

from warpwright.cli.app import main

__all__ = ["main"]
