"""API keys, each with its usage, rate limit and quota. Used on the event loop only."""

import hashlib
import time

from smoothmark_server.protocol.errors import ApiError, build_rate_limit_error
from smoothmark_server.settings import API_KEY_PATTERN, ServerSettings

USAGE_DESCRIPTIONS = {
    "requests": "API requests, refused ones included",
    "queries": "Next-token distributions computed for clients",
    "prompt_tokens": "Prompt tokens received",
}


class Account:
    """`rate_limit` is in requests per second, and `quota` is in queries per `quota_period` seconds."""

    def __init__(self, name: str, rate_limit: float | None, quota: int | None, quota_period: float) -> None:
        self.name, self.usage = name, dict.fromkeys(USAGE_DESCRIPTIONS, 0)
        self._rate_limit, self._quota, self._quota_period = rate_limit, quota, quota_period
        self._bucket_level = self._bucket_capacity = max(1.0, rate_limit or 0)
        self._refill_time = self._period_start_time = time.monotonic()
        self._used_queries = self._reserved_queries = 0

    def count_request(self) -> None:
        """Count a request, and enforce the rate limit with a token bucket."""
        self.usage["requests"] += 1
        if self._rate_limit is None:
            return
        now = time.monotonic()
        refill = (now - self._refill_time) * self._rate_limit
        self._bucket_level, self._refill_time = min(self._bucket_capacity, self._bucket_level + refill), now
        if self._bucket_level < 1:
            raise build_rate_limit_error((1 - self._bucket_level) / self._rate_limit)
        self._bucket_level -= 1

    def reserve_quota(self, queries: int) -> None:
        """Reserve a request's maximum cost, so that concurrent requests cannot exceed the quota."""
        now = time.monotonic()
        if now - self._period_start_time >= self._quota_period:
            self._period_start_time, self._used_queries = now, 0
        if self._quota is not None and queries > (
            remaining_queries := self._quota - self._used_queries - self._reserved_queries
        ):
            raise ApiError(
                f"quota exceeded: this request may need {queries} queries and {remaining_queries} remain",
                status=429,
                code="insufficient_quota",
                retry_after=self._period_start_time + self._quota_period - now,
            )
        self._reserved_queries += queries

    def settle_usage(self, reserved_queries: int, queries: int, prompt_tokens: int) -> None:
        """Release a reservation and charge the actual cost."""
        self._reserved_queries -= reserved_queries
        self._used_queries += queries
        self.usage["queries"] += queries
        self.usage["prompt_tokens"] += prompt_tokens


class AccountRegistry:
    def __init__(self, settings: ServerSettings) -> None:
        self._accounts_by_digest = {
            _hash_secret(match["secret"]): Account(
                f"key{index}",
                float(match["rate"]) if match["rate"] else settings.rate_limit,
                int(match["quota"]) if match["quota"] else settings.quota,
                settings.quota_period,
            )
            for index, match in enumerate(filter(None, map(API_KEY_PATTERN.fullmatch, settings.api_keys)), 1)
        }
        self._admin_digest = _hash_secret(settings.admin_key) if settings.admin_key else None
        self.accounts = list(self._accounts_by_digest.values()) or [
            Account("anonymous", settings.rate_limit, settings.quota, settings.quota_period)
        ]

    def authenticate_client(self, authorization: str) -> Account:
        """Return the account for an `Authorization` header value. Without API keys, every client is anonymous."""
        if not self._accounts_by_digest:
            return self.accounts[0]
        if account := self._accounts_by_digest.get(_hash_bearer_token(authorization)):
            return account
        raise ApiError("missing or incorrect API key", status=401, code="invalid_api_key")

    def is_admin(self, authorization: str) -> bool:
        return _hash_bearer_token(authorization) == self._admin_digest


def _hash_secret(secret: str) -> bytes:
    """Keys are compared by digest, so that the comparison's timing reveals nothing about them."""
    return hashlib.sha256(secret.encode()).digest()


def _hash_bearer_token(authorization: str) -> bytes:
    scheme, _, secret = authorization.partition(" ")
    return _hash_secret(secret.strip() if scheme.lower() == "bearer" else "")
