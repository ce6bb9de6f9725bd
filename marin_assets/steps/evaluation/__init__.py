"""Steps that run a finished model. `marin_assets.inference` does the work."""
