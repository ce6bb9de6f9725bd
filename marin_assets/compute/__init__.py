"""Running one attempt in a worker process."""
