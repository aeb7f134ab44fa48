"""Write docs/app.png: `depthcal app` measuring a length in a rendered room, with the shipped heads.

Needs the `app` extra, playwright and Chromium.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

from PIL import ExifTags, Image
from playwright.sync_api import sync_playwright

import depthcal
from depthcal.app.server import serve_app
from depthcal.demo.scenes import FOCAL, render_scene

SIZE = (600, 800)
POINTS = (0.3, 0.75), (0.7, 0.7)
"""The ends of the measured length, as fractions of the width and height."""


def write_photo(path: Path, seed: int) -> None:
    """Save a rendered room with its 35 mm equivalent focal length in EXIF."""
    exif = Image.Exif()
    focal_in_diagonals = FOCAL["rooms"] * max(SIZE) / (SIZE[0] ** 2 + SIZE[1] ** 2) ** 0.5
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.FocalLengthIn35mmFilm] = round(focal_in_diagonals * 43.27)
    Image.fromarray(render_scene("rooms", seed, SIZE).pixels).save(path, quality=95, exif=exif)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs" / "app.png")
    parser.add_argument("--seed", type=int, default=7, help="selects the room")
    parser.add_argument("--width", type=int, default=1100, help="of the browser window, in pixels")
    parser.add_argument("--caption", help="needed by heads that would otherwise generate one")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as directory, serve_app(depthcal.load("starter")) as url:
        write_photo(photo_path := Path(directory, "room.jpg"), arguments.seed)
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            page = browser.new_page(viewport={"width": arguments.width, "height": 900})
            page.set_default_timeout(180_000)
            page.goto(url)
            if arguments.caption:
                page.get_by_text("Camera and caption").click()
                page.get_by_label("Caption", exact=True).fill(arguments.caption)
                page.get_by_text("Camera and caption").click()
            page.locator("#upload input[type=file]").set_input_files(photo_path)
            page.locator("#downloads a[href$='.ply']").wait_for()
            photo = page.locator("img.photo")
            box = photo.bounding_box()
            for (x, y), label in zip(POINTS, ("Distance", "Length"), strict=True):
                photo.click(position={"x": x * box["width"], "y": y * box["height"]})
                page.locator("#measurement", has=page.locator("strong"), has_text=label).wait_for()
            page.evaluate("scrollTo(0, 0)")
            page.screenshot(path=arguments.out, full_page=True, animations="disabled")
    print(f"Wrote {arguments.out}")


if __name__ == "__main__":
    main()
