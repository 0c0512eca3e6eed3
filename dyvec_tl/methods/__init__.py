"""Latents, interventions, swaps, and their files."""
