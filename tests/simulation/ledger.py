"""The world outside Outlast: what tools have really done. Effects are counted by what they do, not by call id.

An effect is named by a path. `T3.1.0` is the first effect of the second part of task T3, and `T3/a.0` is the first of
item `a` in a fan-out under T3. Every tree of runs has its own paths.
"""

import re
from collections import Counter

PATH = re.compile(r"<([\w./]+)>")


def is_under(path, top):
    return path == top or path.startswith((f"{top}.", f"{top}/"))


def paths_in_notes(text):
    """Return the paths that Outlast's own notes in a message name. A note begins with a bracket."""
    return PATH.findall(text.partition("[")[2])


def top_run(run):
    return run.partition(".")[0]


class Ledger:
    def __init__(self):
        self.effects = Counter()
        """By tree and path."""
        self.finished = set()
        """The tree and path of each task whose model has said that it is finished."""
        self.begun = set()
        """The run and id of each call that a client has carried out."""
        self._idempotency_keys = set()
        self._chosen_repeats = {}

    def has(self, run, path):
        return (top_run(run), path) in self.effects

    def add(self, run, path, idempotency_key=None):
        if idempotency_key is None or idempotency_key not in self._idempotency_keys:
            self._idempotency_keys.add(idempotency_key)
            self.effects[top_run(run), path] += 1

    def allow_repeat(self, run, path):
        """A person, or the agent's own stages, have knowingly had `path` and all that is under it begun again."""
        self._chosen_repeats.setdefault(top_run(run), []).append(path)

    def copy(self, origin, fork):
        """What the origin has done by now counts as done in its fork."""
        for tree, path in list(self.effects):
            if tree == origin:
                self.effects[fork, path] = 1
        self._chosen_repeats[fork] = list(self._chosen_repeats.get(origin, ()))

    def copy_finished(self, origin, fork):
        """A fork takes the results of the items that have ended by the time that a worker makes it."""
        self.finished |= {(fork, path) for tree, path in self.finished if tree == origin}

    def unchosen_repeats(self, run, path):
        chosen = sum(is_under(path, each) for each in self._chosen_repeats.get(top_run(run), ()))
        return max(self.effects[top_run(run), path] - 1 - chosen, 0)
