"""Detecting an attack from the pattern of one client's requests.

Each suspicious prompt adds 1 to the client's suspicion score, and each other prompt subtracts `SCORE_DECAY`. No single
prompt is evidence: only a long run with many suspicious prompts raises the alarm.
"""

import logging
import time
from collections import Counter
from dataclasses import dataclass

from cachetools import LRUCache

from smoothmark_server.guard.fingerprints import RequestFingerprint
from smoothmark_server.guard.signals import REASON_DESCRIPTIONS, SignalExtractor
from smoothmark_server.protocol.errors import build_rate_limit_error

SHORT_OUTPUT_TOKENS = 8  # A few words. Code completion in an editor requests more.
ALARM_THRESHOLD = 30  # More than twice the highest score of the tests' benign traffic.
SCORE_DECAY = 0.5  # The score grows only while more than a third of the prompts are suspicious.
ALARM_SECONDS = 600  # The duration of a throttle, and the minimum interval between two alarms for one client.
MAX_CLIENTS = 50_000  # About 15 MB. The least recently active client is evicted.

logger = logging.getLogger("smoothmark.guard")


@dataclass(slots=True)
class _ClientState:
    prompt_count: int = 0
    score: float = 0
    alarm_end_time: float = 0
    next_request_time: float = 0


class Alarm:
    """Used on the event loop only. `throttle` is in prompts per second, and 0 disables throttling."""

    def __init__(self, throttle: float = 0) -> None:
        self.counts = Counter(dict.fromkeys(REASON_DESCRIPTIONS, 0))
        self._throttle, self._extractor = throttle, SignalExtractor()
        self._clients: LRUCache[int, _ClientState] = LRUCache(MAX_CLIENTS)

    def observe_request(self, client_id: int, client_name: str, request: RequestFingerprint) -> None:
        """Update the client's score, or raise an `ApiError` if the client is throttled.

        `client_id` is a hash of the client's API key or address, and `client_name` is written to the log.
        """
        client, now = self._clients.setdefault(client_id, _ClientState()), time.monotonic()
        if self._throttle and now < client.alarm_end_time:
            if now < client.next_request_time:
                raise build_rate_limit_error(min(client.next_request_time, client.alarm_end_time) - now)
            client.next_request_time = now + request.sequence_count / self._throttle
        for reason, weight in self._extractor.extract_signals(client_id, client.prompt_count, request, now):
            client.prompt_count += 1
            client.score = min(max(client.score + weight * (1 if reason else -SCORE_DECAY), 0), ALARM_THRESHOLD)
            if reason and client.score == ALARM_THRESHOLD and now >= client.alarm_end_time:
                client.alarm_end_time, client.next_request_time = now + ALARM_SECONDS, now
                self.counts[reason] += 1
                logger.warning("alarm: client=%s reason=%s: %s", client_name, reason, REASON_DESCRIPTIONS[reason])
