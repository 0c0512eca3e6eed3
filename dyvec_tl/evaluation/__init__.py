"""Scoring any method on rows, with intervals."""
