"""Runs a Paddle inference model, with the settings of Triton's Paddle backend.

Paddle takes over signal handlers when it is imported, and a bad model can crash it. So `predictor`
runs in a process of its own for each instance, hosted as a Python model is.
"""
