"""Edits, batches of them, and applying them to a user's calls."""
