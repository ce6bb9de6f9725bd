"""The real servers and the fakes that `make test-cluster` starts."""
