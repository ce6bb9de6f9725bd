"""Steps that make tokenizers and token caches."""
