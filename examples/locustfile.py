"""Sends classifier.yaml's requests from Locust, and checks every answer.

locust -f examples/locustfile.py --web-host 127.0.0.1
locust -f examples/locustfile.py --headless -u 8 -r 8 -t 30s --host grpc://localhost:8001
"""

from locust import between, task

from perfkit.locust import InferenceUser


class Visitor(InferenceUser):
    scenario = "classifier.yaml"
    wait_time = between(0.01, 0.05)

    @task(4)
    def browse(self):
        self.infer()  # Drawn from the scenario's mix, by weight.

    @task
    def open_album(self):
        if self.infer("thumbnail"):
            self.infer("album")
