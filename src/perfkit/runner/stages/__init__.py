"""How a job carries out a stage: its pool, its orders, its statistics and its records."""
