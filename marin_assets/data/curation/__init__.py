"""Turning documents into better documents. Each file holds one kind of judgement, or the machinery that runs it."""
