"""A Locust user that sends a scenario's requests and checks the answers.

Importing this imports Locust, which patches the process with gevent. Do so only in a locustfile.
"""

from perfkit.locust.user import InferenceUser

__all__ = ["InferenceUser"]
