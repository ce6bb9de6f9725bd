"""Steps that make checkpoints. `marin_assets.training` does the work."""
