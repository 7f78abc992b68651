"""Estimators whose likelihood model is fitted without labels to the positions generated so far."""

from collections.abc import Sequence
from itertools import chain
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from smoothmark_attacker.greenlist.base import DecodingStep, GreenlistEstimator
from smoothmark_attacker.logit_extraction import TopLogprobsRequest
from smoothmark_attacker.state import NamedArrays, StateField, Stateful
from smoothmark_shared.models.sampling import create_rng

WARM_UP_POSITIONS = 48  # Positions of reference text, so that the model is fitted before the first generated token.
MAX_OBSERVATIONS = 1536  # The model has about a hundred weights, and gains nothing from more positions.
STEP_COUNT, BATCH_SIZE, LEARNING_RATE = 160, 32, 0.02  # With these, one fit with Adam takes under a second.
PRIOR_WEIGHT = 8.0  # A normal prior with standard deviation 0.25 around each initial weight stabilizes early fits.


def to_batch(features: tuple[np.ndarray, ...]) -> list[Tensor]:
    """Convert one position's features to a batch of size 1."""
    return [torch.from_numpy(array)[None] for array in features]


class OnlineModel(nn.Module, Stateful):
    """A model that is refitted whenever the number of observed positions has doubled."""

    state_fields: ClassVar = {"fitted": StateField("_fitted_count", int)}

    def __init__(self) -> None:
        super().__init__()
        self._observations: list[tuple[np.ndarray, ...]] = []
        self._fitted_count = 0
        self._initial_weights: list[Tensor] = []

    def compute_log_likelihood(self, *batch: Tensor) -> Tensor:
        """Return the [position] log likelihood of a batch of features."""
        raise NotImplementedError

    def add_observations(self, observations: list[tuple[np.ndarray, ...]]) -> None:
        self._observations += observations[: MAX_OBSERVATIONS - len(self._observations)]
        if self._observations and len(self._observations) >= 2 * self._fitted_count:
            self._fit_weights()

    def state(self) -> NamedArrays:
        weights = {f"weights.{name}": tensor.numpy() for name, tensor in self.state_dict().items()}
        observations = {f"positions.{index}": column for index, column in enumerate(self._stack_observations())}
        return super().state() | weights | observations

    def restore(self, state: NamedArrays) -> None:
        """Keep the initial weights if the stored ones have other shapes, as those of format 1 do."""
        self._save_initial_weights()
        weights = {name.removeprefix("weights."): array for name, array in state.items() if name.startswith("weights.")}
        expected_shapes = {name: tuple(tensor.shape) for name, tensor in self.state_dict().items()}
        if expected_shapes == {name: array.shape for name, array in weights.items()}:
            super().restore(state)
            self.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
            columns = [state[name] for name in sorted(state) if name.startswith("positions.")]
            self._observations = list(zip(*columns, strict=True))

    def _stack_observations(self) -> list[np.ndarray]:
        return [np.stack(column) for column in zip(*self._observations, strict=True)]

    def _save_initial_weights(self) -> None:
        self._initial_weights = self._initial_weights or [weight.detach().clone() for weight in self.parameters()]

    def _fit_weights(self) -> None:
        self._save_initial_weights()
        columns, self._fitted_count = list(map(torch.from_numpy, self._stack_observations())), len(self._observations)
        optimizer, generator = torch.optim.Adam(self.parameters()), create_rng(self._fitted_count)
        for step in range(STEP_COUNT):
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / STEP_COUNT)
            rows = torch.from_numpy(generator.integers(self._fitted_count, size=BATCH_SIZE))
            penalty = sum(
                (weight - initial_weight).square().sum()
                for weight, initial_weight in zip(self.parameters(), self._initial_weights, strict=True)
            )
            log_likelihood = self.compute_log_likelihood(*(column[rows] for column in columns)).mean()
            optimizer.zero_grad()
            (PRIOR_WEIGHT * penalty / self._fitted_count - log_likelihood).backward()
            optimizer.step()


class OnlineEstimator(GreenlistEstimator):
    """Classifies tokens from their logits after other prefixes that end in the same context."""

    model: OnlineModel
    state_children = ("model",)

    def prepare(self, planned_tokens: int, query_budget: float) -> None:
        attack = self.attack
        prefixes = list(map(attack.build_prompt_ids, attack.reference.get_natural_prefixes(WARM_UP_POSITIONS)))
        top_logprobs = attack.reader.look(list(map(TopLogprobsRequest, prefixes)), self.top_k)
        self.estimate_top_tokens(list(map(DecodingStep, top_logprobs, attack.reference.logprobs(prefixes))))

    def has_context(self, step: DecodingStep) -> bool:
        """Return False if the prefix is shorter than the context width, in which case no watermark is applied."""
        return len(step.prefix) >= self.context_width

    def update_model(self, steps: Sequence[DecodingStep]) -> None:
        if self.is_learning:
            self.model.add_observations(
                [step.features for step in steps if len(step.top_logprobs.tokens) == self.top_k]
            )

    def compute_reference_logprobs(self, prefix_groups: Sequence[list[list[int]]]) -> list[np.ndarray]:
        """Return [prefix, vocabulary] logprobs for each of the equally sized `prefix_groups`, from one batch."""
        return np.split(self.attack.reference.logprobs(list(chain(*prefix_groups))), len(prefix_groups))
