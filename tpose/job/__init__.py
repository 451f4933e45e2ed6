"""One job, from its sources to the atomic rename that publishes its target. Start at `run.py`."""
