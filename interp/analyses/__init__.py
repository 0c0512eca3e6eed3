"""Analyses of any intervention. Each gives numbers, which ``interp.plots`` draws."""
