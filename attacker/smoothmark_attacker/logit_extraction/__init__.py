"""Logit extractors, one for each level of access that an API provides."""

from functools import partial

from smoothmark_attacker.client.capabilities import EndpointCapabilities, LogitAccess
from smoothmark_attacker.client.endpoint import Endpoint
from smoothmark_attacker.logit_extraction.base import LogitExtractor, TopLogprobs, TopLogprobsRequest
from smoothmark_attacker.logit_extraction.bias_search import BiasSearchExtractor
from smoothmark_attacker.logit_extraction.full_vocabulary import FullVocabularyExtractor, fetch_full_logprobs
from smoothmark_attacker.logit_extraction.grouped import (
    ChosenLogprobsExtractor,
    ForcedTokenExtractor,
    LogitBiasExtractor,
)
from smoothmark_attacker.logit_extraction.top_k import TopKExtractor

__all__ = [
    "EndpointCapabilities",
    "FullVocabularyExtractor",
    "LogitAccess",
    "LogitExtractor",
    "TopLogprobs",
    "TopLogprobsRequest",
    "create_extractor",
]


QUERY_EXTRACTORS: dict[LogitAccess, type[TopKExtractor | BiasSearchExtractor]] = {
    LogitAccess.CHOSEN_LOGPROBS: ChosenLogprobsExtractor,
    LogitAccess.BIASED_TOP_K: LogitBiasExtractor,
    LogitAccess.FORCED_TOKEN: ForcedTokenExtractor,
    LogitAccess.TOP_K: TopKExtractor,
    LogitAccess.BIAS_SEARCH: BiasSearchExtractor,
}


def create_extractor(endpoint: Endpoint, capabilities: EndpointCapabilities) -> LogitExtractor:
    """Return the extractor with the lowest query cost that `capabilities` supports."""
    if capabilities.access is LogitAccess.FULL_LOGPROBS:
        fetch_logprobs = partial(fetch_full_logprobs, endpoint, capabilities.packed)
        return FullVocabularyExtractor(fetch_logprobs, endpoint.vocabulary.size, capabilities)
    if capabilities.access is LogitAccess.TEXT_ONLY:
        return LogitExtractor(endpoint.vocabulary.size, capabilities)
    return QUERY_EXTRACTORS[capabilities.access](endpoint, capabilities)
