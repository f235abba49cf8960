"""Whole jobs: a baseline and its load, the capacity search, shrinking, probing a server."""
