"""Tasks of EleutherAI's lm-evaluation-harness, run on our models."""
