"""Tasks of EleutherAI's lm-evaluation-harness: naming them, pinning what they read, and running them on our models."""
