"""The attacker's reference model, and the statistics that it provides without a query."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import cached_property, lru_cache, partial

import numpy as np
import torch
import torch.nn.functional as F

from smoothmark_attacker.settings import AttackerSettings
from smoothmark_shared.models.runner import ModelRunner
from smoothmark_shared.models.sampling import apply_top_p, create_rng, sample_tokens
from smoothmark_shared.models.vocabulary import Vocabulary

OPENING_WORDS = "The In A I We It This For On When But If He She They As".split()  # noqa: SIM905
PASSAGE_TOKENS = 24  # 32 passages of this length estimate the token frequencies in under a second.
PASSAGE_TOP_P = 0.95  # Truncation keeps the passages fluent.
WORD_PREFIX_LENGTH = 12
# Target and reference logits differ a fifth less after 48 tokens than after 12. 96 gains little more.
LONG_PREFIX_LENGTH = 48
TOKEN_PREFIX_LENGTH = 24
# Long prefixes and token prefixes are sampled from this most frequent fraction of the vocabulary.
COMMON_TOKEN_FRACTION = 0.4
# Each passage yields several prefixes. Up to MAX_SHORT_PASSAGE_PREFIXES come from the default passages.
MAX_SHORT_PASSAGE_PREFIXES, MIN_PREFIX_LENGTH = 256, 4
SHORT_PASSAGE_PREFIXES, LONG_PASSAGE_PREFIXES = 8, 96  # The number of prefixes per passage.
# Below this probability, the largest logit_bias may not move a token into the top K.
MIN_EXTRACTABLE_PROBABILITY = np.exp(-65)
MAX_COMPONENTS = 768  # This covers a small model's hidden size, and bounds the time for a large model.
# The minimum cluster includes green and red tokens, and two queries extract the maximum cluster.
MIN_CLUSTER_SIZE, MAX_CLUSTER_SIZE = 16, 39
CENTER_CANDIDATE_COUNT = 4096  # A sample of this size nearly always includes an under-trained token.
CLUSTER_RADIUS = 0.1  # The radius is relative to the median embedding norm.
SKETCH_DIMENSIONS, CENTER_BATCH_SIZE, BIN_COUNT = 32, 32, 1024  # These bound the time and memory of the cluster search.
MIN_SHARED_TOKEN_FRACTION = 0.99  # Models of one family may name their reserved tokens differently.


@lru_cache(8)
def have_same_tokens(endpoint: Vocabulary, reference: Vocabulary) -> bool:
    """Return whether the reference model can read and predict the endpoint's token ids, whatever their padding."""
    if endpoint is reference:
        return True
    token_count = min(endpoint.tokenizer_size, endpoint.size)
    equal_count = sum(map(bytes.__eq__, endpoint.token_bytes[:token_count], reference.token_bytes))
    return max(endpoint.end_ids, default=0) < reference.size and equal_count >= MIN_SHARED_TOKEN_FRACTION * token_count


@lru_cache(8)
def align_vocabulary(endpoint: Vocabulary, reference: Vocabulary | None) -> Vocabulary:
    """Return the endpoint's tokenizer, within the context length of a `reference` that has its tokens."""
    if reference is None or endpoint.max_length <= reference.max_length or not have_same_tokens(endpoint, reference):
        return endpoint
    aligned = copy(endpoint)
    aligned.max_length = reference.max_length
    return aligned


class ReferenceModel:
    def __init__(self, vocabulary: Vocabulary, load_runner: Callable[[], ModelRunner], seed: int) -> None:
        self.vocabulary, self._load_runner, self._seed = vocabulary, load_runner, seed
        self.start_ids = vocabulary.encode("")  # The ids that precede any text, such as BOS.
        self._model_vocab_size = vocabulary.size
        self._resized_models: dict[int, ReferenceModel] = {}

    @classmethod
    def from_settings(cls, settings: AttackerSettings) -> "ReferenceModel":
        load_runner = partial(
            ModelRunner.from_pretrained, settings.reference, settings.device, settings.dtype, backend=settings.backend
        )
        return cls(Vocabulary(settings.reference), load_runner, settings.seed)

    def match_padding(self, endpoint: Vocabulary) -> "ReferenceModel":
        """Return this model with as many logits as `endpoint`, if the two differ only in their padding."""
        if (size := endpoint.size) == self.vocabulary.size or not have_same_tokens(endpoint, self.vocabulary):
            return self
        if size not in self._resized_models:
            resized = ReferenceModel(
                self.vocabulary.with_size(size), lambda: self.runner.with_vocab_size(size), self._seed
            )
            resized._model_vocab_size, self._resized_models[size] = self._model_vocab_size, resized
        return self._resized_models[size]

    @cached_property
    def runner(self) -> ModelRunner:
        """The model, loaded on first use because `recover` needs only the tokenizer."""
        return self._load_runner()

    def logprobs(self, prefixes: Sequence[Sequence[int]]) -> np.ndarray:
        """Return the next-token logprobs, with shape [prefix, vocabulary]."""
        return self.runner.compute_next_logits(prefixes).log_softmax(-1).cpu().numpy()

    def generate_passages(self, count: int, length: int) -> tuple[list[list[int]], np.ndarray]:
        """Sample `count` passages of `length` new tokens. Also return mean token probabilities, shape [vocabulary]."""
        passages = [self.vocabulary.encode(OPENING_WORDS[index % len(OPENING_WORDS)]) for index in range(count)]
        generators = [create_rng(self._seed, 0, index) for index in range(count)]
        frequencies = torch.zeros(self.vocabulary.size)
        for _ in range(length):
            probabilities = self.runner.compute_next_logits(passages).softmax(-1)
            frequencies += probabilities.mean(0).cpu() / length
            probabilities[:, list(self.vocabulary.special_ids)] = 0
            probabilities[:, self.vocabulary.tokenizer_size :] = 0
            tokens = sample_tokens(apply_top_p(probabilities, PASSAGE_TOP_P), generators).tolist()
            for passage, token in zip(passages, tokens, strict=True):
                passage.append(token)
        return passages, frequencies.numpy()

    @cached_property
    def _passages_and_frequencies(self) -> tuple[list[list[int]], np.ndarray]:
        return self.generate_passages(2 * len(OPENING_WORDS), PASSAGE_TOKENS)

    @property
    def passages(self) -> list[list[int]]:
        return self._passages_and_frequencies[0]

    @property
    def token_frequencies(self) -> np.ndarray:
        return self._passages_and_frequencies[1]

    @property
    def extractable_mask(self) -> np.ndarray:
        """Whether each token's logit can be extracted. Pythia's untrained tokens are 800 logits below the rest."""
        has_embedding = np.arange(self.vocabulary.size) < self._model_vocab_size
        return has_embedding & (self.token_frequencies > MIN_EXTRACTABLE_PROBABILITY)

    def get_natural_prefixes(self, count: int) -> list[list[int]]:
        """Return `count` truncations of the model's passages. They share prefixes, so the KV cache makes them cheap."""
        prefixes_per_passage = min(
            SHORT_PASSAGE_PREFIXES if count <= MAX_SHORT_PASSAGE_PREFIXES else LONG_PASSAGE_PREFIXES,
            self.vocabulary.max_length // 8,
        )
        if prefixes_per_passage == SHORT_PASSAGE_PREFIXES and count <= MAX_SHORT_PASSAGE_PREFIXES:
            passages = self.passages
        else:
            passages, _ = self.generate_passages(
                -(-count // prefixes_per_passage), max(PASSAGE_TOKENS, prefixes_per_passage + MIN_PREFIX_LENGTH)
            )
        step = 2 if prefixes_per_passage == SHORT_PASSAGE_PREFIXES else 1
        return [
            passage[: len(passage) - step * offset] for offset in range(prefixes_per_passage) for passage in passages
        ][:count]

    def sample_word_prefixes(self, count: int) -> list[list[int]]:
        """Return `count` sequences of random words. These have high entropy, so two models' logits differ least."""
        token_bytes = self.vocabulary.token_bytes
        tokens = [token for passage in self.passages for token in passage[2:]]
        words = [
            token for token in tokens if token_bytes[token].startswith(b" ") and token_bytes[token][1:].isalpha()
        ] or tokens
        return [create_rng(self._seed, 1, index).choice(words, WORD_PREFIX_LENGTH).tolist() for index in range(count)]

    def sample_long_prefixes(self, count: int) -> list[list[int]]:
        """Return `count` random sequences that are long enough for a model to stop predicting natural language.

        The sequences alternate between sampling from the common tokens and from the tokens of the passages.
        """
        length, pools = min(LONG_PREFIX_LENGTH, self.vocabulary.max_length // 4), self._prefix_token_pools
        return [create_rng(self._seed, 4, index).choice(pools[index % 2], length).tolist() for index in range(count)]

    def sample_token_prefixes(self, count: int) -> list[list[int]]:
        """Return `count` random token sequences for a vocabulary scan. Word sequences skew some models' logits."""
        length, pool = min(TOKEN_PREFIX_LENGTH, self.vocabulary.max_length // 4), self._prefix_token_pools[0]
        return [create_rng(self._seed, 5, index).choice(pool, length).tolist() for index in range(count)]

    @cached_property
    def _prefix_token_pools(self) -> list[np.ndarray]:
        """The common tokens and the passages' tokens, restricted to those that can be sent as text."""
        vocabulary = self.vocabulary
        common_ids = np.argsort(-self.token_frequencies)[: int(COMMON_TOKEN_FRACTION * vocabulary.size)].tolist()
        passage_ids = [token for passage in self.passages for token in passage[2:]]
        is_ascii = np.array([piece.isascii() and bool(piece) for piece in vocabulary.token_bytes])
        is_ascii[list(vocabulary.special_ids)] = False
        return [np.array(pool)[is_ascii[pool]] for pool in (common_ids, passage_ids)]

    def _compute_centered_embeddings(self) -> torch.Tensor:
        """The result is not cached, because it is large and needed only twice."""
        embeddings = self.runner.output_embeddings.float().cpu()
        return embeddings - embeddings.mean(0)

    @cached_property
    def embedding_components(self) -> np.ndarray:
        """The output embeddings' principal components with unit variance, with shape [vocabulary, component]."""
        centered = self._compute_centered_embeddings()
        variances, axes = torch.linalg.eigh((centered.T @ centered).double() / len(centered))
        return (centered @ (axes / variances.clamp(min=1e-12).sqrt()).flip(1)[:, :MAX_COMPONENTS].float()).numpy()

    @cached_property
    def undertrained_tokens(self) -> list[int]:
        """The ids in the tightest cluster of output embeddings, ordered by distance from its center.

        Tokens that are rare in training have nearly identical embeddings, in every model with this tokenizer. Only a
        watermark gives them different logits.
        """
        extractable_ids = torch.from_numpy(np.flatnonzero(self.extractable_mask))
        embeddings = self._compute_centered_embeddings()[extractable_ids]
        # A random projection suffices to locate the cluster. The final distances use the full embeddings.
        projection = create_rng(0).standard_normal((embeddings.shape[1], SKETCH_DIMENSIONS), np.float32)
        sketch = embeddings @ torch.from_numpy(projection)
        centers = torch.from_numpy(create_rng(0).permutation(len(sketch))[:CENTER_CANDIDATE_COUNT])
        center = embeddings[centers[_compute_squared_radii(sketch[centers], sketch).argmin()]]
        center = embeddings[
            torch.cdist(center[None], embeddings)[0].topk(MIN_CLUSTER_SIZE, largest=False).indices
        ].mean(0)
        distances, nearest = torch.cdist(center[None], embeddings)[0].topk(MAX_CLUSTER_SIZE, largest=False)
        cluster_size = int((distances < CLUSTER_RADIUS * embeddings.norm(dim=1).median()).sum())
        return extractable_ids[nearest[: max(MIN_CLUSTER_SIZE, cluster_size)]].tolist()


def _compute_squared_radii(centers: torch.Tensor, points: torch.Tensor) -> torch.Tensor:
    """Return the approximate squared radius around each center that contains MIN_CLUSTER_SIZE points.

    `centers` has shape [center, dimension] and `points` has shape [point, dimension]. Only the nearest point of each
    bin is counted, which avoids a sort.
    """
    padding = -len(points) % BIN_COUNT
    squared_norms, padded = (
        F.pad(points.square().sum(1), (0, padding), value=torch.inf),
        F.pad(points, (0, 0, 0, padding)),
    )
    nearest = [
        torch.addmm(squared_norms, batch, padded.T, alpha=-2).unflatten(1, (-1, BIN_COUNT)).amin(1)
        for batch in centers.split(CENTER_BATCH_SIZE)
    ]
    return torch.cat(nearest).topk(MIN_CLUSTER_SIZE, largest=False).values[:, -1] + centers.square().sum(1)
