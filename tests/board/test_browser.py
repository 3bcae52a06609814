"""The page as a visitor uses it, from a file: by mouse, by keyboard and by touch."""

import math
import shutil
from pathlib import Path

import pytest

NAME = '<img src=x onerror="document.title=1"> a long name, unbroken'
CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
]
# The columns that are partly hidden, behind the names or past the edge.
CUT_COLUMNS = """frame => {
    const cells = [...frame.querySelector("tbody tr").cells];
    const [, name, ...figures] = cells.map(cell => cell.getBoundingClientRect());
    const edges = [name.right, frame.getBoundingClientRect().right];
    return figures.filter(box => edges.some(edge => box.left + 2 < edge && edge < box.right - 2)).length;
}"""


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)


@pytest.fixture
def visit(browser, board, make_entry, run):
    make_entry(NAME).write(board)
    make_entry("twin", weights={"w.npz": b"1"}).write(board)
    run("leaderboard")
    folder, requests, errors = Path("leaderboard").resolve().as_uri(), [], []

    def visit(address="", width=1280, **options):
        page = browser.new_page(viewport={"width": width, "height": 700}, **options)
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(f"{folder}/index.html{address}")
        assert page.title() == "SenseGym leaderboard"
        return page

    yield visit
    for context in browser.contexts:
        context.close()
    assert (errors, [url for url in requests if not url.startswith(folder)]) == ([], [])


def names(page, section):
    return page.locator(f"{section} tbody a:visible").all_inner_texts()


def chosen(page):
    curves = page.locator("article:visible .curve.chosen").all()
    return {curve.get_attribute("data-entry") for curve in curves}


def test_rankings_sort_and_lead_to_sources(visit):
    def ranks():
        return page.locator("#overall tbody td:first-child:visible").all_inner_texts()

    page = visit()
    assert page.locator("header img").evaluate("image => image.naturalWidth") > 0
    assert names(page, "#overall") == [NAME, "uniform", "random", "twin"]
    assert ranks()[:5] == ["1", "2", "3", "", "(1)"]
    for heading, last in [("Scheduler", "uniform"), ("Scheduler", NAME), ("Overall", "random")]:
        page.locator("#overall").get_by_role("button", name=heading).click()
        assert names(page, "#overall")[-2:] == [last, "twin"]
    page.locator("#overall").get_by_role("link", name="random").click()
    assert "def urgency" in page.locator("pre").inner_text()
    page.get_by_role("link", name="See it on each task").click()
    page.wait_for_selector(".scripted")
    assert chosen(page) == {"random", "uniform"}


def test_the_keyboard_chooses_and_the_address_remembers(visit, make_entry):
    page = visit()
    for name in ("Choose none", "random", "uniform", "0.04", "Score", "Score"):
        page.locator("#tasks").get_by_role("button", name=name).first.press("Enter")
    for each in (page, visit("?" + page.url.partition("?")[2])):
        assert chosen(each) == {"random", "uniform"}
        assert names(each, "#tasks")[:2] == ["random", "uniform"]
        result = make_entry("uniform").results[0]
        shown = each.locator("#tasks tr[data-entry=uniform]:visible td").all_inner_texts()
        span = "{:.4f} to {:.4f}".format(*result.interval())
        figures = [f"{value:.4f}" for value in (result.weighted_icv, result.icv, result.eventful_icv)]
        assert shown[1:] == [figures[0], span, *figures[1:], "no"]
    left, right = (dot.bounding_box() for dot in page.locator("#Switch .curve[data-entry=uniform] use").all())
    assert left["x"] < right["x"]
    assert left["y"] < right["y"]  # More senses, fewer violations.


def test_lines_lie_on_their_data_and_a_click_names_them(visit, make_entry):
    def locate_center(selector):
        box = page.locator(f"#Switch {selector}").first.bounding_box()
        return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2

    page = visit()
    page.get_by_role("button", name="Choose all").click()
    page.locator("#Switch .chart > svg").scroll_into_view_if_needed()
    x, _ = locate_center("text:text-is('0.04')")
    low, high = (locate_center(f"text:text-is('{tick}')")[1] for tick in (0.1, 0.2))
    for name in ("uniform", "random", "twin"):
        y = low + (high - low) * math.log(make_entry(name).results[0].weighted_icv / 0.1, 2)
        assert locate_center(f".curve[data-entry={name}] use") == pytest.approx((x, y), abs=1.5)
    page.get_by_role("button", name="Choose none").click()
    page.locator("#Switch .chart > svg").scroll_into_view_if_needed()
    for name, expected in [("random", "random"), ("twin", f"{NAME}, twin (pretrained)")]:
        page.mouse.click(*locate_center(f".curve[data-entry={name}] polyline"))
        assert page.locator("#Switch output:visible").inner_text() == expected
    page.locator("#Switch .chart > svg").click(position={"x": 5, "y": 5})
    assert not page.locator("#Switch output").is_visible()


def test_any_address_shows_a_page(visit):
    page = visit("?task=none&budget=9&sort-overall=-none&compare=%22%5D,random&entries=x")
    assert (len(names(page, "#tasks")), names(page, "#overall")[0], chosen(page)) == (4, NAME, {"random"})
    assert visit("#HazardCart").locator("article:visible h3").all_inner_texts() == ["HazardCart"]
    assert visit(java_script_enabled=False).locator("table:visible").count() == 4


@pytest.mark.parametrize("width", [320, 375, 700])
def test_a_phone_keeps_names_beside_whole_figures(visit, width):
    page = visit(width=width, has_touch=True, is_mobile=True)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    for link in page.locator("nav a:visible").all():
        assert link.bounding_box()["x"] + link.bounding_box()["width"] <= width
    frame = page.locator("#tasks .scroll:visible")
    name = frame.locator("tbody th").first
    start = name.bounding_box()["x"]
    for distance in (0, 70, 1000):
        assert (frame.evaluate(f"frame => (frame.scrollLeft = {distance}, frame.scrollLeft)") > 0) == (
            distance > 0
        )
        assert (frame.evaluate(CUT_COLUMNS), name.bounding_box()["x"]) == (0, start)
    page.locator("#tasks").get_by_role("button", name="HazardCart").tap()
    page.locator("#tasks").get_by_role("button", name="uniform").tap()
    assert page.locator("article:visible h3").inner_text() == "HazardCart"
    assert (len(chosen(page)), "uniform" in chosen(page)) == (1, False)
