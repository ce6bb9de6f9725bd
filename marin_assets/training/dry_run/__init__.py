"""Compiling a run for devices that are not there, to learn what it would hold and send."""
