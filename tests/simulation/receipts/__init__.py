"""Simulated worlds for the receipts of plain activities, on the same processes, store and faults as those of runs.

The rules, the keeper, the sweeper, a workflow's waiting and a person's verdict are the real ones. `temporal.py` stands
in for the server, `bank.py` is what the activities change and judges them, and `world.py` makes things happen.
"""
