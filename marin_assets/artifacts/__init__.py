"""The artifact store: handles, fingerprints, records, attempts and leases. It knows nothing of models."""
