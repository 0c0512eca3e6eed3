"""Edits to activations, their arithmetic, and applying them to a user's calls."""
