"""The point read-out and the cross-section."""

import numpy as np
import pytest
from browser_tabs import HEIGHT, drag, opened, places_of, read_out, wait_until_drawn

from mmsparse.io import PointCloud
from mmsparse.visualization import draw_cloud
from mmsparse.visualization.colours import class_colour

CORNER = np.array([770_600.001, 6_277_550.001, 20.0])
# Flat ground of 41 by 41, a pole in its middle row, and two markers at that row's ends.
GROUND = np.array([[x, y, 0] for x in range(41) for y in range(41) if y != 20 or x not in (0, 40)])
OTHERS = {"water": [0, 20, 0], "rail": [40, 20, 0], "building": [30, 20, 10]}
POLE = {
    "gps_time": (306235306.3905534, "306235306.3905534"),
    "stamp": (np.uint64(1_700_000_000_123_456_789), "1700000000123456789"),
    "intensity": (np.float32(0.34), "0.34"),
    "angle": (np.int16(-1000), "-1000"),
    "confidence": (np.float32("nan"), "NaN"),
    "note": ("mât", "mât"),
}


@pytest.fixture(scope="module")
def site(browser, tmp_path_factory):
    xyz = np.vstack([GROUND, *OTHERS.values()]) + CORNER
    fields = {name: np.zeros(len(xyz), np.asarray(one).dtype) for name, (one, _) in POLE.items()}
    for name, (value, _) in POLE.items():
        fields[name][-1] = value
    fields["same"] = np.full(len(xyz), 0.25)
    labels = ["ground"] * len(GROUND) + list(OTHERS)
    path, cloud = tmp_path_factory.mktemp("page") / "a.html", PointCloud(xyz, fields, np.ones(0))
    draw_cloud(path, cloud, labels=labels, truth=[*labels[:-1], "pole"])
    with opened(browser, path) as tab:
        tab.select_option("#mode", "predicted")
        tab.uncheck("#shade")
        yield tab


@pytest.fixture
def tab(site):
    """From above, with the panel folded away."""
    site.click("#top")
    site.click("#title")
    yield site
    site.keyboard.press("Escape")
    site.click("#title")


def place_of(tab, name, canvas="points"):
    return places_of(tab, class_colour(name), canvas).mean(0)


def test_the_read_out_has_every_digit_and_a_click_holds_it(tab):
    pole = place_of(tab, "building")
    assert read_out(tab, *pole) == {
        **{"x": "770630.001", "y": "6277570.001", "z": "30"},
        **{"errors": "pole as building", "predicted": "building", "true": "pole"},
        **{name: text for name, (_, text) in POLE.items()},
        "same": "0.25",
    }
    water = place_of(tab, "water")
    assert read_out(tab, *water)["x"] == "770600.001"
    tab.mouse.click(*water)
    assert read_out(tab, *pole)["predicted"] == "water"
    tab.keyboard.press("Escape")
    assert read_out(tab, 20, HEIGHT / 2) == {} and tab.is_hidden("#readout")


def test_a_cross_section_shows_its_slab_to_scale(tab):
    west, east = place_of(tab, "water"), place_of(tab, "rail")
    tab.click("#title")
    tab.click("#cut")
    tab.click("#title")
    drag(tab, np.add(east, [4, 0]), np.add(west, [-4, 0]))
    assert tab.input_value("#width") == "1" and tab.text_content("#ends").startswith("42 points")
    # It was drawn from the east, which is then on the left.
    rail, top, water = (place_of(tab, n, "profile-points") for n in ("rail", "building", "water"))
    scale = (water[0] - rail[0]) / 40
    np.testing.assert_allclose(top - rail, [10 * scale, -10 * scale], atol=2)
    assert scale > 5 and read_out(tab, *top)["z"] == "30"

    tab.select_option("#stretch", "5")
    rail, top = (place_of(tab, name, "profile-points") for name in ("rail", "building"))
    assert (rail[1] - top[1]) / (top[0] - rail[0]) == pytest.approx(5, rel=0.1)
    drag(tab, top, np.add(top, [30, 10]))
    np.testing.assert_allclose(place_of(tab, "building", "profile-points") - top, [30, 10], atol=1)

    tab.click("#farther")
    ground = places_of(tab, class_colour("ground"), "profile-points")
    assert not len(places_of(tab, class_colour("building"), "profile-points"))
    assert read_out(tab, *ground[0])["y"] == "6277569.001"
    tab.fill("#width", "3")
    assert tab.text_content("#ends").startswith("124 points")
    tab.click("#close")
    wait_until_drawn(tab)
    assert tab.is_hidden("#section")
