"""What calibration learns about a site's input, in memory that does not grow with the data."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from attn_export.quantize.spill import spilled
from attn_runtime.arrays import Array

# Estimates are pulled towards "no data" as if this many such tokens had been seen as well.
MEAN_PRIOR_TOKENS = 4
COVARIANCE_PRIOR_TOKENS_PER_CHANNEL = 0.25
# Later inputs may move in directions that the data never did, so none is taken to be quieter than this.
DRIFT_SHARE = 0.3
OFFSET_SHARE = 0.1  # likewise for an offset that all channels share
MAX_MEAN_SHARE = 0.5  # of the total variance
SAMPLE_TOKENS = 384
MIN_TOKENS = 32  # statistics of fewer can be worse than none


@lru_cache(maxsize=8)
def _identity(channels: int) -> Array:
    """Shared, as a model has hundreds of inputs of a few widths."""
    return np.broadcast_to(spilled(np.eye(channels, dtype=np.float32)), (channels, channels))  # read-only


@dataclass(frozen=True)
class Sample:
    """Tokens drawn at random, for simulating their rounding. They never leave the exporter."""

    deviations: Array  # [tokens, channels], from the mean
    weights: Array


@dataclass(frozen=True)
class Moments:
    mean: Array  # [channels]
    covariance: Array  # [channels, channels]
    sensitivity: Array | None = None  # [channels]: output error per unit of noise in each channel
    is_measured: bool = True
    sample: Sample | None = None

    @classmethod
    def unknown(cls, channels: int) -> Moments:
        return cls(np.zeros(channels, np.float32), _identity(channels), is_measured=False)

    @property
    def trusted_mean(self) -> Array:
        """Fitting to a mean that dwarfs all else would cost an input that lacks it, so its size is capped."""
        size, most = float(self.mean @ self.mean), MAX_MEAN_SHARE * float(np.trace(self.covariance))
        return self.mean * np.float32(np.sqrt(most / size) if size > most else 1)

    @property
    def second(self) -> Array:
        """The mean of x^T x, which is what rounding has to respect."""
        return self.covariance + np.outer(self.trusted_mean, self.trusted_mean)


class RunningMoments:
    """Weighted mean and covariance, merged batch by batch (Chan's update)."""

    def __init__(self, channels: int) -> None:
        self.tokens = 0
        self.weight = 0.0
        self.mean = np.zeros(channels)
        self.scatter = np.zeros((channels, channels), np.float32)
        self.sensitivity = np.zeros(channels)
        self._random = np.random.default_rng(0)
        self._sample = np.zeros((0, 2 + channels), np.float32)  # a random rank, the weight, the token

    def add(self, tokens: Array, gradients: Array | None = None) -> None:
        """Add [n, channels] tokens. With the output's `gradients`, tokens count as much as they matter."""
        if not len(tokens):
            return
        weights = np.ones(len(tokens), np.float32) if gradients is None else np.square(gradients).sum(1)
        weights = weights / weights.mean() if weights.any() else np.ones_like(weights)
        ranks = self._random.random(len(tokens), np.float32)
        drawn = np.argsort(ranks)[:SAMPLE_TOKENS]
        pool = np.vstack([self._sample, np.column_stack([ranks[drawn], weights[drawn], tokens[drawn]])])
        self._sample = spilled(pool[np.argsort(pool[:, 0])[:SAMPLE_TOKENS]])
        batch_weight, batch_mean = float(weights.sum()), weights @ tokens / weights.sum()
        centred = tokens - batch_mean
        shift, total = batch_mean - self.mean, self.weight + batch_weight
        between = (shift * np.sqrt(self.weight * batch_weight / total)).astype(np.float32)
        rows = np.vstack([centred * np.sqrt(weights)[:, None], between])
        scatter = rows.T @ rows
        self.scatter = spilled(np.add(scatter, self.scatter, out=scatter) if self.tokens else scatter)
        self.mean += shift * batch_weight / total
        self.weight, self.tokens = total, self.tokens + len(tokens)
        if gradients is not None:
            # A token's rounding noise grows with its own range.
            variance = np.diag(scatter) / total
            loudness = np.square(centred) @ (1 / (variance + 1e-3 * variance.mean() + 1e-30))
            self.sensitivity += loudness @ np.square(gradients)

    def moments(self) -> Moments:
        channels, variance = len(self.mean), np.diag(self.scatter) / max(self.weight, 1)
        if not variance.any():
            return Moments.unknown(channels)
        # After an activation most channels may have been silent so far, and any of them can wake up.
        typical = max(np.median(variance), np.minimum(variance, np.quantile(variance, 0.99)).mean() / 3)
        trust = self.tokens / (self.tokens + COVARIANCE_PRIOR_TOKENS_PER_CHANNEL * channels)
        covariance = self.scatter * np.float32(trust / self.weight)
        covariance[np.diag_indices(channels)] += (1 - trust) * (variance + typical) / 2
        covariance[np.diag_indices(channels)] += DRIFT_SHARE * typical
        covariance += np.float32(OFFSET_SHARE * typical)
        mean = self.mean.astype(np.float32)
        # A mean is kept to the extent that it stands out from the error of its own estimate.
        strength = float(mean @ mean)
        mean *= strength / (strength + MEAN_PRIOR_TOKENS * float(variance.sum()) / self.tokens)
        sensitivity = None
        if self.sensitivity.any():
            sensitivity = trust * self.sensitivity + (1 - trust) * self.sensitivity.mean()
        sample = Sample(spilled(self._sample[:, 2:] - mean), self._sample[:, 1].copy())
        return Moments(mean, spilled(covariance), sensitivity, sample=sample)
