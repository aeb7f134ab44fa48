"""`depthcal app` in Chromium on the same machine, with the shipped model."""

import shutil
import statistics
import time
from collections.abc import Iterator

from playwright.sync_api import sync_playwright

import depthcal
from depthcal.app.server import serve_app

from ..inputs import PHOTO_SIZES, write_photo
from ..measurement import Context, Measurement

MAX_CLICK_SECONDS = 0.3
OBSERVE_CLICK = """() => {
    const panel = document.querySelector("#measurement"), initialText = panel.textContent;
    let start;
    document.addEventListener("click", () => { start = performance.now(); }, {capture: true, once: true});
    window.clickSeconds = new Promise(resolve => new MutationObserver(() => {
        if (panel.textContent !== initialText) resolve((performance.now() - start) / 1000);
    }).observe(panel, {childList: true, characterData: true, subtree: true}));
}"""
"""Measures from the click event to the change of the displayed measurement."""
AWAIT_CLICK = "Promise.race([window.clickSeconds, new Promise((_, reject) => setTimeout(reject, 60000))])"


def measure_topic(context: Context) -> Iterator[Measurement]:
    predictor = depthcal.load("starter", device="cpu")
    with serve_app(predictor) as url, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for name, size in list(PHOTO_SIZES.items())[: context.select_size(None, 1)]:
            photo = write_photo(context.directory / f"{size[0]}.jpg", size)
            predictor(photo)
            page = browser.new_page(viewport={"width": 1100, "height": 900})
            page.set_default_timeout(180_000)
            page.goto(url)
            (upload := page.locator("#upload input[type=file]")).wait_for(state="attached")
            start = time.perf_counter()
            upload.set_input_files(photo)
            (image := page.locator("img.photo")).wait_for()
            yield Measurement(f"the page, from upload to depth, {name}", time.perf_counter() - start)

            page.locator("#downloads a[href$='.ply']").wait_for()
            box, times = image.bounding_box(), []
            for i in range(context.select_size(9, 2)):
                page.evaluate(OBSERVE_CLICK)
                image.click(position={"x": (0.1 + 0.09 * i) * box["width"], "y": (0.6 + 0.03 * i) * box["height"]})
                times.append(page.evaluate(AWAIT_CLICK))
            seconds, note = statistics.median(times), f"at most {MAX_CLICK_SECONDS} s; the slowest {max(times):.2f} s"
            yield Measurement(f"the page, one click, {name}", seconds, passed=seconds < MAX_CLICK_SECONDS, note=note)
            page.close()
