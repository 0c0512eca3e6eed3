"""Ablation studies: defining a grid, running its cells, and reporting on them."""
