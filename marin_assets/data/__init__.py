"""Sources, readers, tokenizers, the token cache and mixtures. Nothing here imports JAX."""
