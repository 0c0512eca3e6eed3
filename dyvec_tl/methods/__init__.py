"""Latents, interventions, masked ICL and shared maps, with their files."""
