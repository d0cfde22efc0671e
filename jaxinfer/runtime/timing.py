"""`observability.gpu_timing`: how long the device takes for each bucket, with no extra waiting.

Steps run in order, and the engine waits for each one's tokens anyway. So a step ran from the later
of its launch and its predecessor's end, until its tokens arrived.
"""

import logging
import statistics
import time
from collections import defaultdict

from jaxinfer.runtime.chunks import Bucket

log = logging.getLogger(__name__)
log.setLevel(logging.INFO)  # asking for timing is asking to see it

_REPORT_SECONDS = 5


class StepTimer:
    def __init__(self) -> None:
        self._seconds: defaultdict[Bucket, list[float]] = defaultdict(list)
        self._last_end = self._last_report = time.perf_counter()

    def step_ended(self, bucket: Bucket, launched: float) -> None:
        now = time.perf_counter()
        self._seconds[bucket].append(now - max(launched, self._last_end))
        self._last_end = now
        if now - self._last_report > _REPORT_SECONDS:
            self.report()

    def report(self) -> None:
        for bucket, seconds in sorted(self._seconds.items()):
            median, longest = 1000 * statistics.median(seconds), 1000 * max(seconds)
            log.info(
                "%s: %d steps, median %.2f ms, longest %.2f ms",
                bucket,
                len(seconds),
                median,
                longest,
            )
        self._seconds.clear()
        self._last_report = time.perf_counter()
