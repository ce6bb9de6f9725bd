"""Language models as plain functions on arrays and paths. `config` imports no JAX."""
