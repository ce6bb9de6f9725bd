"""What an experiment declares: handles, their recipes and sources, and how those are encoded and compared."""
