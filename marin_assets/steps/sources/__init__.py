"""What a step can read from outside the store: files, Hub repositories, models and harness tasks."""
