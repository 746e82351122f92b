"""`halfbyte simulate --serve`, as Chromium shows it."""

import http.client
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
from support import halfbyte
from test_simulate import simulate


@pytest.fixture(scope="module")
def url():
    command = [sys.executable, "-m", "halfbyte", "simulate", "--serve", "--port=0", "--steps=40"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        yield server.stdout.readline().strip()
        server.terminate()


@pytest.fixture
def page(browser, url):
    """It may ask only its own server, and its scripts may not fail."""
    page, requests, errors = browser.new_page(reduced_motion="reduce"), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert not errors and all(request.startswith(url) for request in requests)


def read_outs(page):
    page.wait_for_selector("main[aria-busy=false]")
    return dict(page.locator("dd").evaluate_all("all => all.map(dd => [dd.id, dd.textContent])"))


def picture(page):
    return page.locator("canvas").evaluate("canvas => canvas.toDataURL()")


def test_the_controls_tell_the_story(page, url):
    page.goto(url)
    synchronous, first_picture = read_outs(page), picture(page)
    assert synchronous["staleness_mean"] == "0.00" and synchronous["stable"] == "stable"
    assert page.get_by_text("The stability half is illustrative").is_visible()

    for _ in range(3):
        page.get_by_label("Off-policy bound").press("ArrowRight")
    shown, expected = read_outs(page), simulate({"rl.steps": 40, "rl.max_staleness": 3}, card="h200")
    assert shown["speedup"] == f"{expected['speedup']:.2f}\N{MULTIPLICATION SIGN}" != synchronous["speedup"]
    assert shown["utilization"] == f"{expected['utilization']:.0%}" and shown["stable"] == "stable"
    assert (shown["drift"], shown["staleness_mean"]) == (
        f"{expected['drift']:.2f}",
        f"{expected['staleness_mean']:.2f}",
    )
    assert picture(page) != first_picture

    drifts = [float(shown["drift"])]
    for stabilizer in ("Dequantized backward", "Four-over-six", "Last 15%"):
        page.get_by_label(stabilizer).press("Space")
        drifts.append(float(read_outs(page)["drift"]))
    collapsed = read_outs(page)
    assert drifts == sorted(set(drifts)) and collapsed["stable"] == "collapses"

    page.reload()
    assert read_outs(page) == collapsed and not page.get_by_label("Four-over-six").is_checked()
    page.get_by_role("button", name="Use the fastest stable").press("Enter")
    assert read_outs(page)["stable"] == "stable" and page.locator(".point").count() == 36
    page.locator(".point", has_text="bf16, bound 0:").click()
    assert read_outs(page)["speedup"] == "1.00\N{MULTIPLICATION SIGN}"
    assert page.locator("#drift-chart polyline").count() == 3


def test_a_link_sets_the_controls_at_phone_width(page, url):
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(f"{url}?card=b200&model=Qwen1.5-MoE-A2.7B&samplers=0&max_staleness=1&prompts=8")
    kept = read_outs(page)
    assert kept["utilization"] == "100%" and "projection" in page.inner_text("#basis")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.get_by_label("Shared experts").uncheck()
    assert float(read_outs(page)["drift"]) > float(kept["drift"])
    page.get_by_label("weight syncs").fill("4")
    assert "max_staleness=3" in page.url and "keep_shared=0" in page.url

    read_outs(page)
    for button, animations in (("Play", 1), ("Pause", 0)):
        page.get_by_role("button", name=button).click()
        assert page.evaluate("document.getAnimations().length") == animations


def test_a_bad_link_is_explained_and_can_be_mended(page, url):
    page.goto(f"{url}?sigma=<b>wide</b>")
    assert read_outs(page)["speedup"] == "\N{EN DASH}"
    assert page.get_by_role("alert").inner_text() == "sigma is '<b>wide</b>'; it must be a number"
    page.get_by_label("Spread").fill("0.5")
    assert read_outs(page)["stable"] == "stable" and page.inner_text("#error") == ""


def test_the_server_answers_only_for_its_own_page(url):
    address = urlsplit(url)

    def status(path, **headers):
        connection = http.client.HTTPConnection(address.netloc)
        connection.request("GET", path, headers=headers)
        return connection.getresponse().status

    assert address.hostname == "127.0.0.1" and status("/page.js") == 200
    assert status("/../server.py") == 404 and status("/", Host="example.test") == 403
    assert status("/outcome?samplers=99999999999999") == 400 == status("/frontier?drift=nan")
    second = halfbyte("simulate", "--serve", "--steps=1", f"--port={address.port}")
    assert second.returncode == 2 and "choose another --port" in second.stderr
