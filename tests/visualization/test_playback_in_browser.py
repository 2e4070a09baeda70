import numpy as np
import pytest
from browser_tabs import opened, picture, places_of
from recording_files import write_recording

from mmsparse import io
from mmsparse.__main__ import main
from mmsparse.visualization.colours import class_colour

FRAMES, RANGE_COLOUR = 6, "#8fb3d9"


@pytest.fixture(scope="module")
def tab(browser, tmp_path_factory):
    """Track 1 drives east, and track 2 stands north of it. They swap rows from frame to frame."""
    folder, random = tmp_path_factory.mktemp("drive"), np.random.default_rng(0)
    clouds = [random.uniform(-1, 1, (300 + index, 3)) * [20, 20, 0.1] for index in range(FRAMES)]
    write_recording(folder / "drive.bag", clouds)
    for index in range(FRAMES):
        rows = [[2 * index, -8, 0, 4, 2, 2, 0], [5, 8, 0, 4, 2, 2, 0]]
        boxes = io.Boxes(rows, ["Car"] * 2, [0.9] * 2, [[20, 0], [np.nan] * 2], [1, 2])
        path = folder / f"found/drive_{index:06}.json"
        io.write_boxes(path, boxes[np.roll([0, 1], index)], point_range=(0, -15, -1, 18, 15, 1))
    arguments = [folder / "drive.bag", "--labels", folder / "found", "-o", folder / "a.html"]
    assert main(["show", *map(str, arguments)]) == 0
    with opened(browser, folder / "a.html") as tab:
        tab.click("#top")
        yield tab


def test_the_slider_shows_a_frame_with_its_stamp(tab):
    tab.fill("#time", "0")
    first = picture(tab)
    tab.fill("#time", "3")
    assert tab.text_content("#moment") == "drive_000003 · stamp 1700000000.423456789 · 0.30 s"
    assert tab.text_content("#count") == "303 points" and picture(tab) != first
    tab.press("#overlay", ",")
    assert tab.input_value("#time") == "2"


def test_playing_goes_through_every_frame_and_stops(tab):
    tab.fill("#time", "0")
    tab.evaluate("""() => {
        window.seen = [];
        const note = (changes) => seen.push(...changes.map((one) => one.addedNodes[0].data));
        new MutationObserver(note).observe(document.getElementById("count"), { childList: true });
    }""")
    tab.click("#play")
    tab.wait_for_selector("#moment:has-text('0.50 s')")
    assert tab.evaluate("seen") == [f"{300 + index} points" for index in range(1, FRAMES)]
    assert tab.text_content("#play") == "Play"


def test_a_track_keeps_a_colour_of_its_own(tab):
    for name in ("trails", "velocity"):
        tab.get_by_label(name).uncheck()
    moves = []
    for colour in tab.evaluate("[1, 2].map(trackColour)"):
        tab.fill("#time", "0")
        before = places_of(tab, colour, "overlay").mean(0)
        tab.fill("#time", "5")
        moves.append(places_of(tab, colour, "overlay").mean(0) - before)
    assert moves[0][0] > 60 and abs(moves[0][1]) < 3 and abs(moves[1]).max() < 3
    assert not len(places_of(tab, class_colour("Car"), "overlay"))
    tab.select_option("#box-mode", "class")
    assert len(places_of(tab, class_colour("Car"), "overlay"))
    for name in ("trails", "velocity"):
        without = picture(tab, "overlay")
        tab.get_by_label(name).check()
        assert picture(tab, "overlay") != without


def test_the_models_range_is_outlined(tab):
    width, height = np.ptp(places_of(tab, RANGE_COLOUR, "overlay"), axis=0)
    assert width / height == pytest.approx(18 / 30, rel=0.05)
    tab.get_by_label("model's range").uncheck()
    assert not len(places_of(tab, RANGE_COLOUR, "overlay"))


def test_the_view_follows_tiles_that_lie_far_apart(browser, tmp_path):
    xyz = np.random.default_rng(0).uniform(0, 10, (200, 3))
    (tmp_path / "tiles").mkdir()
    for name, points in dict(a=xyz[:0], b=xyz + 5000, c=xyz + 900_000).items():
        np.save(tmp_path / f"tiles/{name}.npy", points)
    assert main(["show", str(tmp_path / "tiles"), "-o", str(tmp_path / "a.html")]) == 0
    with opened(browser, tmp_path / "a.html") as tab:
        tab.select_option("#mode", "plain")
        tab.uncheck("#shade")
        for index in "12":
            tab.fill("#time", index)
            assert np.ptp(places_of(tab, "rgb(200, 215, 230)"), axis=0).min() > 200
        assert tab.text_content("#moment") == "c.npy"
