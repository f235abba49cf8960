"""Plots. Each is described once, then laid out for the HTML report or drawn for a notebook."""
