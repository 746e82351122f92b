"""`halfbyte report`, as Chromium shows it."""

import json
import shutil

import pytest
from commands import halfbyte
from support import PROMPTS, read_rows, train, write_rows

import halfbyte as hb
from halfbyte._report import find_settings, render_page

MARKUP = "\n</pre></table><script>document.title = 'ran'</script><img src=x> &amp; {{ 7 * 7 }} <!-- 答"
TITLES = "Reward,Evaluation,Gradient norm,Log-prob gap,Mean log-prob gap,KL,Entropy,Staleness,Throughput"
TITLES += ",Failed rewards,Truncation"


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report offline. The page may ask for nothing but itself, and may log nothing."""
    page, events = browser.new_page(offline=True), []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    path = tmp_path / "report.html"

    def open_report(*folders):
        if folders:
            path.write_text(render_page(find_settings(list(map(str, folders)))), encoding="utf-8")
        page.goto(path.as_uri())
        return page

    yield open_report
    page.close()
    assert set(events) == {path.as_uri()}


@pytest.fixture(scope="module")
def runs(tiny_model, tmp_path_factory):
    """Two seeds under nvfp4, and one under bf16."""
    root = tmp_path_factory.mktemp("runs")
    held_out = write_rows(root / "held-out.jsonl", PROMPTS[:4])
    settings = {"eval.source": str(held_out), "algorithm.log_kl": True, "run.save_checkpoints": False}
    for name, recipe, seed in (("a0", "nvfp4", 0), ("a1", "nvfp4", 1), ("b", "bf16", 0)):
        train(tiny_model, root / name, recipe=recipe, seed=seed, set=settings)
    return root


@pytest.fixture
def run(runs, tmp_path):
    """A copy to change."""
    return shutil.copytree(runs / "a0", tmp_path / "run", ignore=shutil.ignore_patterns("model"))


def chart(page, title):
    return page.get_by_role("img", name=title, exact=True)


def drawn_values(page, title, shape):
    """Reads a shape's heights off a linear axis, by where the browser put its labels."""
    labels = chart(page, title).locator("g:first-of-type text")
    ticks = labels.evaluate_all("all => all.map(label => [+label.textContent, +label.getAttribute('y')])")
    heights = chart(page, title).locator(shape).evaluate("shape => [...shape.points].map(point => point.y)")
    (low, bottom), (high, top) = ticks[0], ticks[-1]
    return [low + (high - low) * (y - bottom) / (top - bottom) for y in heights]


def test_seeds_are_a_band_around_their_mean(runs, show, tmp_path):
    assert halfbyte("report", runs, runs / "b", cwd=tmp_path).stdout == "report.html\n"
    page = show()
    assert [text.split() for text in page.locator(".legend label").all_inner_texts()] == [
        ["nvfp4", "2", "runs"],
        ["bf16"],
    ]
    for title in TITLES.split(","):
        assert chart(page, title).is_visible() and chart(page, title).locator("polyline").count() == 2

    seeds = [[row["reward"] for row in read_rows(runs / name / "metrics.jsonl")] for name in ("a0", "a1")]
    steps = list(zip(*seeds, strict=True))
    means, band = [sum(step) / 2 for step in steps], [*map(min, steps), *map(max, steps[::-1])]
    assert drawn_values(page, "Reward", ".setting-0 polyline") == pytest.approx(means, abs=1e-3)
    assert drawn_values(page, "Reward", ".band") == pytest.approx(band, abs=1e-3)
    assert "exactly 0" in chart(page, "Log-prob gap").text_content()
    assert "exactly 0" not in chart(page, "KL").text_content()
    assert "recipe.format" in page.inner_text("#differences")

    page.get_by_label("bf16").uncheck()
    assert chart(page, "Reward").locator("polyline:visible").count() == 1
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


@pytest.mark.parametrize(
    ("seeds", "paths", "groups"),
    [
        ([8, 10], ["/starts/8/model", "/starts/10/model"], [[0, 1]]),
        ([1, 2], ["/1/sft-seed-1", "/1/sft-seed-2"], [[0, 1]]),
        ([1, 2], ["data/seed1.jsonl", "data/seed2.jsonl"], [[0, 1]]),
        ([0, 1, 0, 1], ["/a/0", "/a/1", "/b/0", "/b/1"], [[0, 1], [2, 3]]),
        ([0, 1], ["/shards/0", "/shards/0"], [[0, 1]]),
        ([0, 1, 0, 1], ["/shards/0", "/shards/0", "/shards/1", "/shards/1"], [[0, 1], [2, 3]]),
        ([2, 3], ["Qwen/Qwen2", "Qwen/Qwen3"], [[0], [1]]),
        ([1, 2], ["/models/1.5B", "/models/2.5B"], [[0], [1]]),
        ([1, 2], ["/steps/100", "/steps/200"], [[0], [1]]),
    ],
)
@pytest.mark.parametrize("key", ["model.path", "data.source", "eval.source"])
def test_seeds_may_each_have_their_own_inputs(tmp_path, key, seeds, paths, groups):
    for number, (seed, path) in enumerate(zip(seeds, paths, strict=True)):
        (tmp_path / str(number)).mkdir()
        config = f'format_version = 1\nrl.seed = {seed}\n{key} = "{path}"\n'
        (tmp_path / str(number) / "config.toml").write_text(config)
    settings = find_settings([str(tmp_path)])
    assert [[int(run.path.name) for run in setting.runs] for setting in settings] == groups
    alone = [setting.runs[0] for setting in settings if len(setting.runs) == 1]
    assert all(run.config[key] in paths for run in alone)


def test_a_long_run_keeps_its_spikes(run, show):
    rows = [{"step": step, "grad_norm": 0.5 * (step % 3), "grad_spike": 0} for step in range(1, 20_001)]
    rows[7_776] |= {"grad_norm": 4e4, "grad_spike": 1}
    page = show(write_rows(run / "metrics.jsonl", rows).parent)
    (ring,) = page.locator(".spike").all()
    assert ring.text_content().endswith("step 7777: 4e+04")
    top_of_band = chart(page, "Gradient norm").locator(".band").evaluate("band => band.getBBox().y")
    assert top_of_band == pytest.approx(float(ring.get_attribute("cy")), abs=0.01)
    assert len(page.content()) < 100_000


def test_prompts_completions_and_names_stay_text(run, runs, show):
    chat = [{"role": "user", "content": MARKUP}]
    group = {"prompt": chat, "ground_truth": MARKUP, "completions": [MARKUP, "\ud83d"], "rewards": [1, None]}
    write_rows(run / "samples.jsonl", [{"step": 1, **group}])
    config = run / "config.toml"
    config.write_text(
        config.read_text().replace('prompt_suffix = ""', f"prompt_suffix = {json.dumps(MARKUP)}")
    )
    page = show(run.rename(run.with_name("<img src=y>")), runs / "a1")
    assert page.title() == "Halfbyte report" and page.locator("script, img").count() == 0
    assert page.locator(".completion").all_text_contents()[:2] == [MARKUP, "\\ud83d"]
    assert page.locator(".prompt").first.text_content() == f"user: {MARKUP}"
    assert MARKUP in page.text_content(".legend") and "<img src=y>" in page.inner_text("#runs")


def test_an_agents_figures_and_the_rollouts_of_any_step(run, show, tmp_path):
    figures = {
        "reward/format": 1,
        "reward/<b>": 0.5,
        "turns_mean": 2,
        "tool_error_fraction": 0.25,
        "rewards_failed": 6,
    }
    write_rows(run / "metrics.jsonl", [{"step": step, **figures} for step in range(1, 31)])
    write_rows(run / "eval.jsonl", [{"step": step, **figures} for step in (0, 30)])
    parts = {
        "rewards": [1.5] * 12,
        "reward/format": [1] * 12,
        "reward/<b>": [0.5] * 12,
        "truncated": [True] * 12,
    }
    groups = [
        {"step": step, "completions": [f"at {step}" + "." * 5000] * 12, **parts} for step in range(1, 31)
    ]
    write_rows(run / "samples.jsonl", groups)
    halfbyte("report", run, "--step=17", cwd=tmp_path)
    page = show()
    expected = {
        "reward/<b>": 0.5,
        "reward/format, held out": 1,
        "Turns": 2,
        "Tool errors": 0.25,
        "Failed rewards": 0.75,
    }
    for title, value in expected.items():
        assert drawn_values(page, title, "polyline")[-1] == pytest.approx(value, abs=0.01)
    assert "75.0%" in page.inner_text("#runs") and chart(page, "Tool calls").count() == 0

    for step, is_whole in ((16, False), (17, True)):
        page.get_by_text(f"Step {step}", exact=True).click()
        texts = page.locator(".completion:visible", has_text=f"at {step}.").all_inner_texts()
        assert len(texts) == 12 and ("left out" not in texts[0]) == is_whole
    assert page.locator(".details:visible").first.inner_text() == "format 1, <b> 0.5, truncated"


def test_a_run_in_progress(run, show):
    for name in ("summary.json", "eval.jsonl"):
        (run / name).unlink()
    lines = (run / "metrics.jsonl").read_text().splitlines(keepends=True)
    (run / "metrics.jsonl").write_text("".join(lines[:2]) + lines[2][:40])
    page = show(run)
    assert "2 of 4, unfinished" in page.inner_text("#runs")
    assert len(drawn_values(page, "Reward", "polyline")) == 2 and chart(page, "Evaluation").count() == 0

    for name in ("metrics.jsonl", "samples.jsonl"):
        (run / name).unlink()
    assert "0 of 4, unfinished" in show(run).inner_text("#runs")


def test_bad_folders_are_refused_by_name(run, tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "config.toml").write_text("theme = 'dark'\n")
    (run / "metrics.jsonl").write_text('{"step": 1}\nnonsense\n')
    for name, message in (("nowhere", "no such folder"), ("other", "holds no run"), ("run", "jsonl line 2")):
        with pytest.raises(hb.InputError, match=message):
            find_settings([str(tmp_path / name)])
