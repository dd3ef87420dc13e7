"""Your own Temporal activities. `worker.py` lists them."""
