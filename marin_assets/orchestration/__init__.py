"""Handles as Dagster assets, and the coordinator that builds them."""
