"""Workers on other machines, reached through Locust's master and worker runners.

    run ── socket ── master.py ── Locust ── member.py ── socket ── engine

The two relays carry the very bytes that a run exchanges with a local worker. They alone import
Locust, which patches its process with gevent, so neither shares one with the run or the engine.
"""
