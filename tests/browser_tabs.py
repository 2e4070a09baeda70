"""Working an HTML viewer in a real browser."""

from contextlib import contextmanager

import numpy as np

WIDTH, HEIGHT = 800, 520


@contextmanager
def opened(browser, path):
    """A tab without a network. It ends by checking that the page was silent and loaded nothing."""
    viewport = {"width": WIDTH, "height": HEIGHT}
    with browser.new_context(viewport=viewport, offline=True) as context:
        tab, complaints, requests = context.new_page(), [], []
        tab.on("console", lambda message: complaints.append(message.text))
        tab.on("pageerror", lambda error: complaints.append(str(error)))
        tab.on("request", lambda request: requests.append(request.url))
        tab.goto(path.as_uri())
        yield tab
    assert complaints == [] and requests == [path.as_uri()]


def wait_until_drawn(tab):
    tab.wait_for_selector("body[data-drawn]", state="attached")


def picture(tab, canvas="points"):
    wait_until_drawn(tab)
    return tab.evaluate("(id) => document.getElementById(id).toDataURL()", canvas)


def places_of(tab, colour, canvas="points"):
    """(N, 2) x and y in the window of a canvas's pixels of a CSS colour, or near to it."""
    wait_until_drawn(tab)
    find = """([id, colour]) => {
        const canvas = document.getElementById(id), { width, height } = canvas;
        const copy = new OffscreenCanvas(width, height + 1).getContext("2d");
        copy.drawImage(canvas, 0, 0);
        Object.assign(copy, { fillStyle: colour }).fillRect(0, height, 1, 1);
        const { data } = copy.getImageData(0, 0, width, height + 1);
        const [places, end, top] = [[], width * height, canvas.getBoundingClientRect().top];
        const gap = (i, part) => Math.abs(data[4 * i + part] - data[4 * end + part]);
        const isAlike = (i) => gap(i, 0) < 6 && gap(i, 1) < 6 && gap(i, 2) < 6;
        for (let i = 0; i < end; i++)
            if (data[4 * i + 3] && isAlike(i)) places.push(i % width, top + Math.floor(i / width));
        return places.join(" ");
    }"""
    return np.array(tab.evaluate(find, [canvas, colour]).split(), float).reshape(-1, 2)


def drag(tab, start, end, button="left"):
    wait_until_drawn(tab)
    tab.mouse.move(*start)
    tab.mouse.down(button=button)
    tab.mouse.move(*end, steps=2)
    tab.mouse.up(button=button)


def read_out(tab, x, y):
    """What the page says with the pointer at a place."""
    wait_until_drawn(tab)
    tab.mouse.move(x, y)
    names, values = (tab.locator(f"#values {tag}").all_text_contents() for tag in ("th", "td"))
    return dict(zip(names, values, strict=True))
