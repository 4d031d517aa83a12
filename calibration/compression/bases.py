"""Orderings of a tensor's components by their effect on the box, from which any leading part can be kept."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import linalg
from scipy.fft import dct

# Fractions of the mean diagonal that are added to it. They guard the directions that the samples do not cover.
GRADIENT_DAMPING, ACTIVATION_DAMPING = 1e-2, 1e-3


@dataclass(frozen=True)
class Moments:
    """The statistics of a tensor's channels over samples and positions."""

    mean: np.ndarray
    """Zero at the input of a padded layer, where a bias cannot replace a constant channel."""
    covariance: np.ndarray
    """About `mean`."""
    gradient_covariance: np.ndarray

    def select_channels(self, kept: np.ndarray, synthesis: np.ndarray) -> "Moments":
        """Return the moments of the channels `kept`, from which `synthesis` computes all channels."""
        gradient_covariance = synthesis.T @ self.gradient_covariance @ synthesis
        return Moments(self.mean[kept], self.covariance[np.ix_(kept, kept)], gradient_covariance)


class Basis(NamedTuple):
    """x − mean = synthesis @ analysis @ (x − mean), with the components in descending order of importance."""

    analysis: np.ndarray
    synthesis: np.ndarray


def _create_basis(analysis: np.ndarray, synthesis: np.ndarray) -> Basis:
    return Basis(np.ascontiguousarray(analysis, np.float32), np.ascontiguousarray(synthesis, np.float32))


def _damp(matrix: np.ndarray, fraction: float) -> np.ndarray:
    """The result is float64, for the factorizations. Stored matrices are float32, to halve their memory."""
    return matrix + (fraction * matrix.diagonal().mean() + 1e-30) * np.eye(len(matrix))


def compute_principal_basis(moments: Moments) -> Basis:
    """Return the basis whose truncation to any rank minimizes the expected squared change of the outputs.

    With the gradient covariance L Lᵀ and the covariance C, it consists of the eigenvectors of Lᵀ C L.
    """
    factor = linalg.cholesky(_damp(moments.gradient_covariance, GRADIENT_DAMPING), lower=True)
    vectors = linalg.eigh(factor.T @ _damp(moments.covariance, ACTIVATION_DAMPING) @ factor, driver="evd")[1][:, ::-1]
    return _create_basis((factor @ vectors).T, linalg.solve_triangular(factor.T, vectors))


def compute_projection(principal: Basis, moments: Moments, rank: int) -> Basis:
    """Return the first `rank` components of `principal`, rotated and scaled for INT8.

    Their variances span orders of magnitude, but INT8 has one scale for a tensor. A rotation spreads them evenly.
    """
    analysis, synthesis = principal
    rotation = dct(np.eye(rank), type=4, norm="ortho")
    analysis, synthesis = rotation @ analysis[:rank], synthesis[:, :rank] @ rotation.T
    scale = np.sqrt(np.mean((analysis @ _damp(moments.covariance, ACTIVATION_DAMPING)) * analysis) * len(synthesis))
    return Basis(analysis / scale, synthesis * scale)


def order_channels(consumers: list[Moments]) -> np.ndarray:
    """Return the channel indices in the order in which to keep them, for layers that read the same channels.

    Each next channel is the one that the earlier ones predict worst, weighted by its gradient. That is a pivoted
    Cholesky factorization with the same pivots for all `consumers`.
    """
    covariances = np.stack([_damp(moments.covariance, ACTIVATION_DAMPING) for moments in consumers])
    weights = np.stack([_damp(moments.gradient_covariance, GRADIENT_DAMPING).diagonal() for moments in consumers])
    residuals, factors, order = covariances.diagonal(0, 1, 2).copy(), np.zeros_like(covariances), list[int]()
    for step in range(weights.shape[1]):
        scores = (weights * residuals).sum(0)
        scores[order] = -np.inf
        order.append(pivot := int(scores.argmax()))
        rows = covariances[:, pivot] - (factors[:, None, :step, pivot] @ factors[:, :step])[:, 0]
        factors[:, step] = rows / np.sqrt(rows[:, pivot, None])
        residuals -= factors[:, step] ** 2
    return np.array(order)


def compute_channel_basis(moments: Moments, order: np.ndarray) -> Basis:
    """Return the basis whose first k components span the channels `order[:k]`, and predict the rest from them."""
    factor = linalg.cholesky(_damp(moments.covariance, ACTIVATION_DAMPING)[np.ix_(order, order)], lower=True)
    inverse_order = np.argsort(order)
    return _create_basis(
        linalg.solve_triangular(factor, np.eye(len(order)), lower=True)[:, inverse_order], factor[inverse_order]
    )


def compute_reconstruction(moments: Moments, kept: np.ndarray) -> np.ndarray:
    """Return the least-squares matrix that computes all centered channels from those in `kept`."""
    covariance = _damp(moments.covariance, ACTIVATION_DAMPING)
    return linalg.solve(covariance[np.ix_(kept, kept)], covariance[kept], assume_a="pos").T
