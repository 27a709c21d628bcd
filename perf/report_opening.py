"""How long the report of 33,027 questions takes to open in Chromium.

python perf/report_opening.py
"""

import shutil
import tempfile
import time
from pathlib import Path

import fakes
from playwright.sync_api import sync_playwright
from smoke import choose_size

import tellback

IMAGES, QUESTIONS = choose_size((657, 33_027), (4, 8))

with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
    data = fakes.write_questions(Path(scratch), IMAGES, QUESTIONS)
    fakes.write_images(data, IMAGES, 512)
    given = {"data": data, "captions": data / "captions.json", "output_path": data / "run"}
    report = Path(tellback.run("captionqa", reader=fakes.FakeModel(), **given)["files"]["report"])
    page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
    started = time.perf_counter()
    page.goto(report.as_uri())
    page.locator("article").first.wait_for()
    print(f"{report.stat().st_size / 1e6:.1f} MB, open in {time.perf_counter() - started:.2f} s")
