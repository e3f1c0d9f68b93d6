from itertools import permutations

import numpy as np
import pytest

from armory_clamp._support.errors import InputError
from armory_clamp.site import PatchSite, RepeatedSite
from tests.helpers import square

SHAPE = (60, 80)


def test_a_square_covers_its_corner_pixels_and_no_more():
    expected = np.zeros(SHAPE, bool)
    expected[5:25, 10:30] = True
    site = PatchSite.from_metadata({"gs_coords": square(10, 5, 20)}, SHAPE)
    assert np.array_equal(site.footprint(), expected)
    assert np.array_equal(PatchSite.from_metadata(site.to_metadata(), SHAPE).footprint(), expected)


def test_corner_order_does_not_move_the_patch():
    corners = np.array([[10, 8], [50, 4], [47, 40], [13, 33]])
    expected = PatchSite.from_metadata({"gs_coords": corners}, SHAPE).footprint()
    for order in permutations(corners):
        assert np.array_equal(
            PatchSite.from_metadata({"gs_coords": order}, SHAPE).footprint(), expected
        )


def test_a_repeated_site_covers_its_parts_and_not_what_lies_between():
    visible, expected = np.ones(SHAPE, bool), np.zeros(SHAPE, bool)
    visible[:, :12] = False
    expected[5:15, 12:20] = expected[50:, 70:] = True
    site = RepeatedSite.of([square(10, 5, 10), square(70, 50, 20), square(200, 0, 9)], visible)
    assert np.array_equal(site.footprint(), expected)
    assert np.array_equal(PatchSite.from_metadata(site.to_metadata(), SHAPE).footprint(), expected)
    assert not RepeatedSite.of([], visible).footprint().any()


@pytest.mark.parametrize("value", [1, 255])
def test_the_mask_and_the_frames_edge_cut_the_patch(value):
    mask = np.full((*SHAPE, 3), value, np.uint8)
    mask[:, :5] = 0
    site = PatchSite.from_metadata({"gs_coords": square(-10, -10, 30), "mask": mask}, SHAPE)
    assert site.footprint().sum() == 20 * 15


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({}, "no 'gs_coords'"),
        ({"gs_coords": [[0, 0], [9, 0], [9, 9]]}, "four finite"),
        ({"gs_coords": [[0, 0], [9, 0], [9, np.nan], [0, 9]]}, "four finite"),
        ({"gs_coords": [[0, 0], [5, 5], [10, 10], [20, 20]]}, "degenerate"),
        ({"gs_coords": [[0, 0], [0, 0], [10, 0], [10, 10]]}, "degenerate"),
        ({"gs_coords": [[0, 0], [30, 0], [5, 5], [0, 30]]}, "degenerate"),
        ({"gs_coords": square(200, 0, 20)}, "outside the frame"),
        ({"gs_coords": square(0, 0, 10**6)}, "four times"),
        ({"gs_coords": square(0, 0, 20), "mask": np.ones((6, 8))}, "mask: its shape"),
    ],
)
def test_bad_metadata_is_explained(metadata, message):
    with pytest.raises(InputError, match=message):
        PatchSite.from_metadata(metadata, SHAPE)
