"""What is sent and when: payload pools and arrival schedules, all from a seed."""
