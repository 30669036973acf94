"""Time that moves only when a test moves it."""

# A power of two, so that sums of ticks and of the tests' durations are exact.
TICK = 2**-20


class FakeClock:
    def __init__(self, now=1024.0):
        self.now = now

    def __call__(self):
        return self.now

    def advance(self, seconds):
        self.now += seconds
