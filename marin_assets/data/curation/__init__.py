"""Filtering, cleaning, deduplicating and scoring documents, and the passes over a corpus that apply those."""
