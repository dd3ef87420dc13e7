"""Your own Temporal workflows. `worker.py` lists them."""
