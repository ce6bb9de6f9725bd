"""Handles as Dagster's assets, steps and events."""
