"""Configs, which import no JAX. A default here never changes: a field left at it is not in the fingerprint."""
