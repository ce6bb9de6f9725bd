"""Deciding what to build, by comparing handles with records. Nothing here writes to the store."""
