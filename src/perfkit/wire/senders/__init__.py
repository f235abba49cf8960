"""Senders carry the load: many calls at once, on an event loop, one sender for each server."""
