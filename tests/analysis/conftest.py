import shutil

import pytest
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="module")
def browser():
    names = ["chromium", "chromium-browser", "google-chrome"]
    program = next(filter(None, map(shutil.which, names)), None)
    if program is None:
        pytest.skip("no Chromium on PATH")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program) as launched,
    ):
        yield launched


@pytest.fixture
def page(browser):
    """No test may cause a request or an error."""
    requests, problems = [], []
    with browser.new_context(
        viewport={"width": 1280, "height": 800}, permissions=["clipboard-read"]
    ) as context:
        context.on("request", lambda request: requests.append(request.url))
        context.on("console", lambda message: problems.append(message.text))
        context.on("weberror", lambda error: problems.append(error.error))
        yield context.new_page()
    assert [url for url in requests if not url.startswith(("file:", "data:", "blob:"))] == []
    assert problems == []
