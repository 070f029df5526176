"""The paper's view of a window of updates: standardise, project with PCA, split with KMeans."""

import numpy as np


def project(points: np.ndarray) -> np.ndarray:
    """The first two principal components of the standardised points."""
    points = np.asarray(points, dtype=np.float64)
    spread = points.std(axis=0)
    standardised = (points - points.mean(axis=0)) / np.where(spread > 0, spread, 1)
    left, singular_values, _ = np.linalg.svd(standardised, full_matrices=False)
    components = (left * singular_values)[:, :2]
    return np.pad(components, ((0, 0), (0, 2 - components.shape[1])))


def two_means(points: np.ndarray, seed: int = 0) -> np.ndarray:
    """Each point's cluster under the paper's KMeans settings. Cluster 1 is never the larger."""
    from sklearn.cluster import KMeans  # slow to import, and most runs never need it

    if len(np.unique(points, axis=0)) < 2:
        return np.zeros(len(points), dtype=int)
    kmeans = KMeans(n_clusters=2, n_init=10, max_iter=300, tol=0.0004, algorithm="lloyd", random_state=seed)
    labels = kmeans.fit_predict(points).astype(int)
    return 1 - labels if labels.mean() > 0.5 else labels
