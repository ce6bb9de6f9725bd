"""Recorded speech as text that a language model can learn, and the scoring of transcripts."""
