"""Figures of the analyses' numbers: ``plot_*`` in matplotlib, and ``explore_*`` in plotly."""
