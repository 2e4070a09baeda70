import numpy as np
import pytest
from browser_tabs import drag, opened, picture, read_out

from mmsparse.io import Boxes, PointCloud
from mmsparse.visualization import draw_cloud

MARKUP = '</script><img src="missing.png" onerror="document.title=1"><!-- $data & "'


@pytest.fixture(scope="module")
def tab(browser, tmp_path_factory):
    """Projected points in two classes, west and east, with a box."""
    random = np.random.default_rng(0)
    xyz = random.uniform(-1, 1, (3000, 3)) * [20, 20, 2] + [500_000, 5_400_000, 300]
    fields = {name: random.random(3000) for name in ("intensity", "red", "green", "blue")}
    fields[MARKUP] = np.full(3000, MARKUP)
    boxes = Boxes([[500_000, 5_400_000, 300, 12, 6, 4, 0.5]], [MARKUP], [0.5])
    path = tmp_path_factory.mktemp("page") / "view.html"
    cloud = PointCloud(xyz, fields, np.ones(3000, bool))
    draw_cloud(path, cloud, boxes, xyz[:, 0] > 500_000, ["west", MARKUP], title=MARKUP)

    with opened(browser, path) as tab:
        yield tab


def middle_of_points(tab):
    picture(tab)
    return tab.evaluate("""() => {
        const copy = new OffscreenCanvas(innerWidth, innerHeight).getContext("2d");
        copy.drawImage(document.getElementById("points"), 0, 0);
        const { data, width } = copy.getImageData(0, 0, innerWidth, innerHeight);
        let [count, x, y] = [0, 0, 0];
        for (let i = 0; i < data.length / 4; i++)
            if (data[4 * i + 3]) [count, x, y] = [count + 1, x + (i % width), y + i / width];
        return [x / count, y / count];
    }""")


def test_orbit_zoom_and_centre_change_the_picture_and_reset_restores_it(tab):
    tab.click("#reset")
    first = picture(tab), picture(tab, "overlay")
    for move in [
        lambda: drag(tab, (450, 240), (490, 270)),
        lambda: (tab.mouse.move(450, 240), tab.mouse.wheel(0, -200), tab.wait_for_timeout(200)),
        lambda: tab.mouse.dblclick(400, 240),
        lambda: tab.press("#overlay", "ArrowLeft"),
    ]:
        move()
        assert picture(tab) != first[0] and picture(tab, "overlay") != first[1]
        tab.click("#reset")
        assert (picture(tab), picture(tab, "overlay")) == first


def test_the_cloud_follows_a_pan(tab):
    tab.click("#top")
    before = middle_of_points(tab)
    drag(tab, (450, 240), (490, 270), "right")
    np.testing.assert_allclose(np.subtract(middle_of_points(tab), before), [40, 30], atol=6)


def test_colour_modes_legend_and_scores(tab):
    tab.click("#top")
    modes = tab.locator("#mode option").all_text_contents()
    assert modes == ["class", "rgb", "height", "intensity", "plain"]
    assert len({(tab.select_option("#mode", mode), picture(tab))[1] for mode in modes}) == 5
    tab.get_by_label("west").uncheck()
    assert middle_of_points(tab)[0] > 400
    tab.get_by_label("west").check()
    with_box = picture(tab, "overlay")
    tab.fill("#score", "0.6")
    assert picture(tab, "overlay") != with_box
    tab.fill("#score", "0")


def test_names_stay_text(tab):
    assert tab.title() == tab.text_content("#title") == MARKUP
    assert tab.locator(".name").all_text_contents() == ["west", MARKUP, MARKUP]
    tab.click("#top")
    values = read_out(tab, 420, 240)
    assert values[MARKUP] == values["class"] == MARKUP
    assert tab.locator("img").count() == 0
