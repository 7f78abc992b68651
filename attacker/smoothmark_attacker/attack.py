"""The immutable context that a method receives. To replace a component, build another `Attack`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from smoothmark_attacker.client.endpoint import Endpoint, TokenIds
from smoothmark_attacker.client.replay_cache import ReplayCache
from smoothmark_attacker.client.request_log import RequestLog
from smoothmark_attacker.declarations import Need
from smoothmark_attacker.errors import MissingReference, NoRoute
from smoothmark_attacker.logit_extraction import EndpointCapabilities, LogitAccess, LogitExtractor, create_extractor
from smoothmark_attacker.prompts import encode_user_prompt
from smoothmark_attacker.reference import ReferenceModel, have_same_tokens
from smoothmark_attacker.settings import AttackSettings
from smoothmark_shared.errors import InputError
from smoothmark_shared.models.vocabulary import Vocabulary

# Extracting the vocabulary in slices leaves some groups partly filled, which adds this factor to the cost.
PARTIAL_GROUP_OVERHEAD = 1.01


@dataclass(frozen=True)
class Connection:
    endpoint: Endpoint
    capabilities: EndpointCapabilities
    extractor: LogitExtractor


@dataclass(frozen=True)
class Attack:
    settings: AttackSettings
    vocabulary: Vocabulary  # The endpoint's tokenizer.
    load_reference: Callable[[], ReferenceModel]  # It returns the same instance on every call.
    request_log: RequestLog
    connection: Connection | None = None  # It is None if the method needs no endpoint.
    replay_cache: ReplayCache = field(default_factory=ReplayCache)

    @property
    def reference(self) -> ReferenceModel:
        """The reference model, loaded on first use, for token ids of `vocabulary`. Requests do not need it."""
        if not self.has_matching_reference:
            raise MissingReference(
                f"no route: this method needs a --reference with the tokenizer of {self.vocabulary.name}, "
                f"and the reference is {self.settings.reference}"
            )
        return self.load_reference()

    @property
    def has_matching_reference(self) -> bool:
        return self.settings.has_reference and have_same_tokens(self.vocabulary, self.load_reference().vocabulary)

    def with_reference_vocabulary(self) -> "Attack":
        """Return a copy without an endpoint, whose token ids are the reference's. Text is all that the two share."""
        if not self.settings.has_reference:
            raise MissingReference("no route: this method needs a --reference, which may have any tokenizer")
        return replace(self, vocabulary=self.load_reference().vocabulary, connection=None)

    @property
    def endpoint(self) -> Endpoint:
        return self._required_connection.endpoint

    @property
    def allowances(self) -> EndpointCapabilities:
        return self._required_connection.capabilities

    @property
    def reader(self) -> LogitExtractor:
        return self._required_connection.extractor

    @property
    def _required_connection(self) -> Connection:
        if self.connection is None:
            raise InputError("this method uses the endpoint, though its `needs` say that it does not")
        return self.connection

    def with_capabilities(self, capabilities: EndpointCapabilities) -> "Attack":
        """Return a copy that uses `capabilities` and the cheapest extractor for them."""
        return replace(
            self, connection=Connection(self.endpoint, capabilities, create_extractor(self.endpoint, capabilities))
        )

    def with_request_fields(self, fields: Mapping[str, Any]) -> "Attack":
        """Return a copy that adds `fields` to every request body."""
        connection = replace(self._required_connection, endpoint=self.endpoint.with_request_fields(fields))
        return replace(self, connection=connection).with_capabilities(self.allowances)

    def with_extractor(self, extractor: LogitExtractor) -> "Attack":
        """Return a copy with the same capabilities, and thus the same strategy, whose logits come from `extractor`."""
        return replace(self, connection=replace(self._required_connection, extractor=extractor))

    def require_capabilities(self, needs: Need) -> None:
        """Raise `NoRoute` with the reason if the endpoint does not meet `needs`."""
        if Need.CONTINUATION in needs and not self.allowances.continues:
            raise NoRoute("no route: the endpoint does not continue a reply, so no text can be built token by token")
        if Need.LOGPROBS in needs and not self.allowances.top_k:
            raise NoRoute("no route: this method needs logprobs, and the endpoint shows none")
        if Need.BIAS in needs and not self.allowances.bias_works:
            raise NoRoute("no route: this method needs logit_bias, and the endpoint has none that works")
        if Need.WHOLE_DISTRIBUTIONS in needs and not self.allowances.can_extract_logits:
            raise NoRoute(f"no route to a whole distribution: the endpoint offers {self.allowances.access}")
        if (
            Need.WHOLE_DISTRIBUTIONS in needs
            and self.allowances.access is LogitAccess.FORCED_TOKEN
            and not self.settings.one_by_one
        ):
            raise NoRoute(
                "the endpoint's logprobs ignore logit_bias, so a whole distribution would cost "
                f"{self.vocabulary.size:,} queries; pass --one-by-one to pay that"
            )

    def require_expected_cost(self, needs: Need) -> None:
        """Raise `NoRoute` if a method would extract hundreds of distributions by bias search without an opt-in."""
        is_cost_accepted = self.settings.one_by_one or self.settings.max_queries is not None
        if (
            Need.WHOLE_DISTRIBUTIONS in needs
            and self.allowances.access is LogitAccess.BIAS_SEARCH
            and not is_cost_accepted
        ):
            raise NoRoute(
                f"the endpoint shows no logprobs, so each of this method's distributions would cost up to "
                f"{self.queries_per_distribution:,} queries; pass --one-by-one to pay that, or --max-queries"
            )

    def whole(
        self, prefixes: Sequence[TokenIds], on_progress: Callable[[int], None] = lambda tokens: None
    ) -> np.ndarray:
        """Return the target's logprobs, with shape [prefix, vocabulary].

        `on_progress` receives each batch's logit count.
        """
        self.require_capabilities(Need.WHOLE_DISTRIBUTIONS)
        return self.reader.get_full_logprobs(prefixes, on_progress)

    @property
    def queries_per_distribution(self) -> float:
        cost = self.allowances.queries_per_logit * self.vocabulary.size
        return max(1, math.ceil(cost * PARTIAL_GROUP_OVERHEAD)) if self.allowances.can_extract_logits else cost

    @property
    def uses_chat(self) -> bool:
        return self.connection is not None and self.endpoint.chat_template is not None

    def build_prompt_ids(self, tokens: TokenIds) -> list[int]:
        """Return a prefix that the endpoint accepts. It ends in `tokens` if the endpoint supports continuation."""
        if not self.allowances.continues:
            return encode_user_prompt(self.vocabulary, self.vocabulary.decode(tokens))
        template = self.endpoint.chat_template
        return [*(template.default_prompt_ids if template else self.endpoint.start_ids), *tokens]

    def drop_last_tokens(self, prefix: TokenIds, count: int) -> list[int] | None:
        """Return `prefix[:-count]`, or None if no token would remain after the chat prompt or the start token."""
        template = self.endpoint.chat_template
        required_ids = template.get_prompt_ids(prefix) if template else self.endpoint.start_ids
        return list(prefix[:-count]) if len(prefix) - count > len(required_ids) else None

    def retokenize(self, prefix: TokenIds) -> list[int]:
        return self.endpoint.retokenize(prefix) if self.connection else list(prefix)

    def format_query_count(self) -> str:
        return f"{self.request_log.queries:,} queries"
