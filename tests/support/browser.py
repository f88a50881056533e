"""Headless Chromium, as found on PATH."""

import contextlib
import shutil

import pytest
from playwright.sync_api import sync_playwright


@contextlib.contextmanager
def page(*, webgpu=False):
    """Fails if a script throws, or if anything is asked of another host."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.fail("chromium is not on PATH. Install it, or leave these tests out with -k 'not browser'.", False)
    flags = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"] * webgpu
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=flags) as browser:
        opened, problems = browser.new_page(viewport={"width": 1000, "height": 700}), []
        opened.set_default_timeout(120_000)
        opened.on("pageerror", problems.append)
        opened.requested = []
        opened.on("request", lambda request: opened.requested.append(request.url))
        yield opened
        local = ("http://127.0.0.1:", "file:", "blob:", "data:")
        assert not problems and all(url.startswith(local) for url in opened.requested)
