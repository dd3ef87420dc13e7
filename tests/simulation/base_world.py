"""What the worlds of runs and of receipts share: the kernel, the story, and the counting of faults."""

from collections import Counter

from tests.simulation.processes import Kernel, Process


class BaseWorld:
    """A subclass has the coroutine `_live`, and fills `workers`."""

    def __init__(self, seed, random, max_steps):
        self.seed, self.random, self.kernel = seed, random, Kernel()
        self._process = Process(self.kernel, "the world")
        self.story, self.counts, self.mishaps, self.workers = [], Counter(), {}, []
        self.is_calm, self._max_steps, self.steps_taken = False, max_steps, 0

    def run(self):
        try:
            self.kernel.run(self._process.start(self._live()))
        finally:
            self.kernel.close()

    def say(self, what):
        self.story.append((self.kernel.now_s, what))

    def count(self, fault):
        self.counts[fault] += 1

    def later(self, seconds, callback):
        self._process.call_later(seconds, callback)

    def some_worker(self):
        return self.random.choice(self.workers)

    def mishap(self, where):
        if waiting := self.mishaps.get(where):
            self.count(f"{where} mishap")
            self.say(f"the {where}: {waiting[-1]}")
            return waiting.pop()
        return None
