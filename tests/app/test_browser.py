"""The page in Chromium, served with a predictor whose depth is known."""

import io
import os
import shutil
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest
from PIL import ExifTags, Image

from depthcal.errors import DepthcalError
from tests.predict import fakes

pytestmark = pytest.mark.integration
sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect
expect.set_options(timeout=30_000)

DESKTOP = {"viewport": {"width": 1280, "height": 900}}
PHONE = {"viewport": {"width": 375, "height": 700}, "is_mobile": True, "has_touch": True}


@pytest.fixture(scope="module")
def predictor():
    return fakes.create_predictor(needs_caption=False)


@pytest.fixture(scope="module")
def url(predictor):
    from depthcal.app.server import serve_app

    with serve_app(predictor) as address:
        directory = Path(os.environ["GRADIO_TEMP_DIR"])
        yield address
    assert not directory.exists()


@pytest.fixture(scope="module")
def browser():
    with sync_api.sync_playwright() as playwright:
        executable = shutil.which("chromium") or playwright.chromium.executable_path
        if not Path(executable).exists():
            pytest.skip("install Chromium, or run `playwright install chromium`")
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def open_page(browser, url):
    """Open the page as a new visitor. A request to any other address is blocked, and fails the test."""
    contexts, problems = [], []

    def block_request(route):
        problems.append(route.request.url)
        route.abort()

    def open_visitor_page(device):
        contexts.append(browser.new_context(**device))
        contexts[-1].route(lambda address: not address.startswith(url), block_request)
        page = contexts[-1].new_page()
        page.set_default_timeout(30_000)
        page.on("pageerror", problems.append)
        page.goto(url)
        return page

    yield open_visitor_page
    for context in contexts:
        context.close()
    assert problems == []


def encode_wall(red, equivalent_focal=None):
    """A 400x300 PNG whose predicted depth is 2 m for `red` = 204, and 5 m for 51."""
    exif, buffer = Image.Exif(), io.BytesIO()
    if equivalent_focal:
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.FocalLengthIn35mmFilm] = equivalent_focal
    pixels = fakes.generate_image(300, 400)
    pixels[..., 0] = red
    Image.fromarray(pixels).save(buffer, "PNG", exif=exif.tobytes())
    return buffer.getvalue()


def upload_file(page, content, name="wall.png"):
    page.locator("#upload input[type=file]").set_input_files({"name": name, "mimeType": "image/png", "buffer": content})


def click_image(page, x, y, view="photo"):
    image = page.locator(f"img.{view}")
    image.wait_for()
    box = image.bounding_box()
    image.click(position={"x": x * box["width"], "y": y * box["height"]})


def download_depth(page):
    with page.expect_download() as download:
        page.locator("#downloads a[href$='.npy']").click()
    return np.load(download.value.path())


def read_canvas(page):
    script = "canvas => new Promise(resolve => requestAnimationFrame(() => resolve(canvas.toDataURL())))"
    return page.locator("#cloud canvas").evaluate(script)


def count_drawn_pixels(page):
    script = "canvas => new Uint32Array(canvas.getContext('2d').getImageData(0, 0, 720, 540).data.buffer)"
    return page.locator("#cloud canvas").evaluate(script + ".filter(Boolean).length")


@pytest.mark.parametrize("device", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_measure_correct_and_download_without_running_the_backbone_again(open_page, predictor, device):
    page = open_page(device)
    upload_file(page, encode_wall(204, equivalent_focal=26))
    expect(page.locator("#details")).to_contain_text("Focal length: 300 px")
    expect(page.locator("#details")).to_contain_text("EXIF")
    expect(page.locator(".legend")).to_contain_text("2.00 m")
    run_count, measurement = len(predictor.calls.batch_sizes), page.locator("#measurement")

    click_image(page, 0.5, 0.5)
    expect(measurement).to_contain_text("Distance 2.00 m 90% interval: 1.70 m to 2.36 m")
    click_image(page, 0.875, 0.5, "depth")
    expect(measurement).to_contain_text("Length")
    assert float(measurement.locator("strong").inner_text().split()[0]) == pytest.approx(1, abs=0.02)
    expect(page.locator("svg.photo circle")).to_have_count(2)
    assert page.locator("svg.photo").bounding_box() == pytest.approx(page.locator("img.photo").bounding_box(), abs=1)

    page.get_by_label("Known length").fill("three")
    page.get_by_role("button", name="Correct the scale").click()
    expect(measurement).to_contain_text("must be a number")
    page.get_by_label("Known length").fill("2,5")
    page.get_by_role("button", name="Correct the scale").click()
    expect(measurement).to_contain_text("2.50 m as entered")
    np.testing.assert_allclose(download_depth(page), 5, rtol=0.02)
    assert len(predictor.calls.batch_sizes) == run_count

    assert count_drawn_pixels(page) > 20_000
    initial_view = read_canvas(page)
    canvas = page.locator("#cloud canvas")
    canvas.drag_to(canvas, source_position={"x": 100, "y": 100}, target_position={"x": 200, "y": 120})
    assert read_canvas(page) != initial_view
    assert page.evaluate("document.documentElement.scrollWidth") <= device["viewport"]["width"]


def test_visitors_keep_separate_state_and_an_invalid_file_is_explained(open_page):
    first, second = open_page(DESKTOP), open_page(DESKTOP)
    upload_file(first, encode_wall(204))
    upload_file(second, encode_wall(51))
    for page, metres in ((first, 2), (second, 5)):
        expect(page.locator("#details")).to_contain_text("estimated")
        click_image(page, 0.5, 0.5)
        expect(page.locator("#measurement")).to_contain_text(f"Distance {metres}.00 m")
        np.testing.assert_allclose(download_depth(page), metres, rtol=1e-5)

    link = second.locator("#downloads a[href$='.npy']").get_attribute("href")
    second.locator("#upload").get_by_label("Clear").click()
    upload_file(second, b"not an image", "notes & more.png")
    expect(second.get_by_role("alert")).to_contain_text("more.png is not an image")
    expect(second.locator("img.photo")).to_be_hidden()
    assert not second.request.get(link).ok
    np.testing.assert_allclose(download_depth(first), 2, rtol=1e-5)

    caption = "<i>{{7}} ${6 * 7}</i>"
    first.get_by_text("Camera and caption").click()
    for _ in range(5):  # on a loaded machine, input sent right after the accordion opens can be lost
        first.get_by_label("Caption", exact=True).fill(caption)
        first.get_by_label("Focal length in pixels").fill("640")
        first.get_by_role("button", name="Predict again").click()
        with suppress(AssertionError):
            expect(first.locator("#details")).to_contain_text(caption, timeout=5000)
            break
    expect(first.locator("#details")).to_contain_text("640 px")
    expect(first.locator("#details")).to_contain_text(caption)
    first.wait_for_function("document.querySelector('#cloud canvas').toDataURL().length > 20000")


def test_server_listens_on_loopback_and_refuses_other_host_headers(url):
    import httpx

    port = urlsplit(url).port
    listeners = [each.laddr for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN]
    assert [address.ip for address in listeners if address.port == port] == ["127.0.0.1"]
    assert httpx.get(url, headers={"Host": "other.invalid"}, trust_env=False).status_code == 400


def test_port_in_use_is_refused(url, predictor, monkeypatch):
    from depthcal.app.server import serve_app

    monkeypatch.setenv("GRADIO_TEMP_DIR", os.environ["GRADIO_TEMP_DIR"])
    with pytest.raises(DepthcalError, match="--port"), serve_app(predictor, urlsplit(url).port):
        pass
