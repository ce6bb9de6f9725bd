"""Write docs/ui.png: the quickstart's graph and loss curve, cut out of two pages of the Dagster UI.

It needs the `test` extra, and Chromium on the PATH. After `make quickstart`:

    marin-assets ui quickstart &
    python -m scripts.draw_ui_picture http://127.0.0.1:3000
"""

import base64
import sys
from pathlib import Path

from playwright.sync_api import Page

from marin_assets.artifacts.graph.handle import lineage
from marin_assets.experiments import quickstart
from marin_assets.orchestration.asset_groups import graph_page
from marin_assets_tests.support.ui import browser_page

WIDTH = 900  # As wide as GitHub shows a README. The picture has twice as many pixels, for sharp text.
LAYOUT = """
<body style="margin: 0; padding: 12px 0; background: white; font: 600 15px sans-serif; text-align: center">
<div>The graph of assets</div><img src="{graph}" style="zoom: 0.5; margin: 12px 0 24px">
<div>The loss curve of checkpoints/quickstart</div><img src="{curve}" style="zoom: 0.5; margin-top: 12px">
</body>
"""


def graph(page: Page, url: str) -> bytes:
    names = [handle.name for handle in lineage([quickstart.build()])]
    page.goto(url + graph_page(names))
    page.get_by_text("python-bpe").first.wait_for()
    page.wait_for_timeout(4000)  # The graph glides into place.
    boxes = page.locator("svg foreignObject").evaluate_all("all => all.map(each => each.getBoundingClientRect())")
    left, top = (min(box[side] for box in boxes) - 4 for side in ("left", "top"))
    right, bottom = (max(box[side] for box in boxes) + 4 for side in ("right", "bottom"))
    return page.screenshot(clip={"x": left, "y": top, "width": right - left, "height": bottom - top})


def loss_curve(page: Page, url: str) -> bytes:
    page.goto(f"{url}/assets/checkpoints/quickstart")
    page.get_by_role("row").filter(has_text="loss_curve").get_by_text("Show Markdown").click()
    return page.get_by_alt_text("loss curve").screenshot(animations="disabled")


def main(url: str) -> None:
    with browser_page() as first:
        page = first.context.browser.new_page(viewport={"width": 1500, "height": 800}, device_scale_factor=2)
        page.set_default_timeout(60_000)
        parts = {"graph": graph(page, url), "curve": loss_curve(page, url)}
        page.goto("about:blank")
        page.set_viewport_size({"width": WIDTH, "height": 100})
        sources = {name: "data:image/png;base64," + base64.b64encode(part).decode() for name, part in parts.items()}
        page.set_content(LAYOUT.format(**sources))
        page.screenshot(path=Path(__file__).parents[1] / "docs/ui.png", full_page=True)


if __name__ == "__main__":
    main(sys.argv[1])
