"""Shipped experiments. They use the public API alone, so each is also an example to copy."""
