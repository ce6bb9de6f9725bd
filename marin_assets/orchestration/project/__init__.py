"""Our assets inside a Dagster project: someone else's, or our own code location."""
