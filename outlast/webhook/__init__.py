"""Telling the operator's webhook that a run needs a person, has stalled or has ended.

A notice goes from hand to hand, and each hand lets go only when the next holds it. A mark in the store comes before the
checkpoint that calls for a notice. Before the run's activity returns, the mark becomes a workflow of its own, which
posts until the receiver takes it. So no crash loses a notice, and the run never waits for the receiver.
"""
