"""Coding harnesses: programs that run an agent loop of their own. `base.py` has the protocol that each adapter follows.

An adapter imports its maker's SDK, and is itself imported only when a turn needs it. May import `tools` and `core`.
"""
