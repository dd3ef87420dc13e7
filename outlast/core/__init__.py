"""The rules of a run, as data and pure functions.

Nothing here does I/O, reads a clock, draws a random number or imports temporalio. Time and ids come in as arguments.
"""
