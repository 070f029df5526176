import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.preprocessing import StandardScaler

from fedcouple.coupling.clusters import project, two_means


def test_projection_is_pca_of_the_standardised_points():
    points = np.random.default_rng(0).normal(size=(20, 6)) * [1, 10, 100, 0, 1, 1]
    expected = PCA(2).fit_transform(StandardScaler().fit_transform(points))
    assert np.abs(project(points)) == pytest.approx(np.abs(expected))


def test_one_point_still_has_two_components():
    assert project(np.ones((1, 5))).tolist() == [[0, 0]]


@pytest.mark.parametrize("seed", range(3))
def test_cluster_one_is_the_smaller(seed):
    assert two_means(np.array([[9.0], [0], [0.1], [9.1], [0.2]]), seed).tolist() == [1, 0, 0, 1, 0]


def test_equal_points_are_one_cluster():
    assert not two_means(np.ones((4, 2))).any()
