"""Builds the `Attack` and owns the resources to close after a run. The endpoint is contacted on first use."""

import math
from collections.abc import Sequence
from functools import cache, cached_property

from smoothmark_attacker.attack import Attack, Connection
from smoothmark_attacker.client.discovery import discover_capabilities
from smoothmark_attacker.client.endpoint import Endpoint
from smoothmark_attacker.client.replay_cache import ReplayCache
from smoothmark_attacker.client.request_log import RequestLog
from smoothmark_attacker.client.transport import Transport
from smoothmark_attacker.declarations import Need
from smoothmark_attacker.logit_extraction import create_extractor
from smoothmark_attacker.prompts import build_history, encode_prompts
from smoothmark_attacker.reference import ReferenceModel, align_vocabulary
from smoothmark_attacker.settings import AttackSettings
from smoothmark_shared.errors import InputError
from smoothmark_shared.models.vocabulary import Vocabulary
from smoothmark_shared.text_files import TextRow


class Connector:
    def __init__(
        self,
        settings: AttackSettings,
        request_log: RequestLog | None = None,
        replay_cache: ReplayCache | None = None,
        reference: ReferenceModel | None = None,
        tokenizer: Vocabulary | None = None,
    ) -> None:
        """Create the transport without sending a request.

        Args:
            reference: A loaded model to use instead of `settings.reference`.
            tokenizer: The endpoint's tokenizer. The default is `settings.tokenizer`, or else the reference's. If it is
                given, the reference is loaded only when a method uses it.
        """
        self.settings, self._tokenizer = settings, tokenizer
        self._load_reference = cache(lambda: reference or ReferenceModel.from_settings(settings))
        self.request_log, self.replay_cache = (
            request_log or RequestLog(None, settings.max_queries),
            replay_cache or ReplayCache(),
        )
        self._transport = Transport(settings, self.request_log, self.replay_cache)

    @property
    def reference(self) -> ReferenceModel:
        return self._load_reference().match_padding(self.vocabulary)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """The endpoint's tokenizer."""
        if self._tokenizer:
            return self._tokenizer
        reference = self._load_reference().vocabulary if self.settings.has_reference else None
        if self.settings.tokenizer:
            return align_vocabulary(Vocabulary(self.settings.tokenizer), reference)
        if reference is None:
            raise InputError("without a reference, pass the served model as --tokenizer")
        return reference

    @cached_property
    def attack(self) -> Attack:
        """The connected attack. The first access spends the queries for capability discovery."""
        with self.request_log.enter_phase("connect"):
            capabilities = discover_capabilities(self.endpoint, self.settings)
        self.vocabulary = self.endpoint.vocabulary  # Discovery may have removed padding that the endpoint lacks.
        connection = Connection(self.endpoint, capabilities, create_extractor(self.endpoint, capabilities))
        return self._build_attack(connection)

    def _build_attack(self, connection: Connection | None) -> Attack:
        return Attack(
            self.settings, self.vocabulary, lambda: self.reference, self.request_log, connection, self.replay_cache
        )

    def create_attack(
        self, prompts: Sequence[TextRow], needs: Need, reserved_tokens: int, max_length: float = math.inf
    ) -> tuple[Attack, list[list[int]]]:
        """Return an attack that meets `needs`, and the token ids of `prompts`.

        Each prompt must leave `reserved_tokens` completion tokens within `max_length` and the model's context length.
        """
        vocabulary, settings = self.vocabulary, self.settings
        if not needs:
            return self._build_attack(None), encode_prompts(
                vocabulary, prompts, settings, reserved_tokens, int(min(max_length, vocabulary.max_length))
            )
        max_length = int(min(max_length, self.endpoint.max_length))
        # Validate the prompts before the first query.
        prompt_ids = encode_prompts(vocabulary, prompts, settings, reserved_tokens, max_length)
        if template := self.attack.endpoint.chat_template:
            chat_settings = settings.model_copy(update={"chat": True})
            prompt_ids = encode_prompts(vocabulary, prompts, chat_settings, reserved_tokens, max_length)
            for history in filter(None, (build_history(prompt, settings.system) for prompt in prompts)):
                template.register_history(history)
            if Need.CONTINUATION in needs:
                prompt_ids = list(map(template.append_continuation_header, prompt_ids))
        self.attack.require_capabilities(needs if prompts else needs & ~Need.CONTINUATION)
        return self.attack, prompt_ids

    @cached_property
    def endpoint(self) -> Endpoint:
        """The endpoint without capability discovery, which suffices for requests with conversations."""
        with self.request_log.enter_phase("connect"):
            return Endpoint(self._transport, self.vocabulary, self.settings.model, self.settings.dialect)

    @property
    def is_connected(self) -> bool:
        return "attack" in vars(self)

    def reset_connection(self) -> None:
        """Make the next access to `attack` repeat capability discovery."""
        del self.attack

    def close(self) -> None:
        if "endpoint" in vars(self):
            self.endpoint.close()
        self._transport.close()
