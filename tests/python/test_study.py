"""The stability study's statistics and its runner, which are in bench/stability."""

import csv
import json
import math
import os
import time
from argparse import Namespace
from functools import partial
from pathlib import Path

import pretrained
import pytest
from arms import ARMS, Arm
from claims import CLAIMS, Claim, Interval, student_quantile
from fit import fit
from results import FIGURES, FINAL, Run, folder_of, read_results, roughness
from sharing import run_all
from study import advance
from tables import arms_table, claims_table, runs_csv

from halfbyte._demo.model import write_description


@pytest.mark.parametrize(("freedom", "tabulated"), [(1, 12.706), (2, 4.303), (7, 2.365), (30, 2.042)])
def test_students_quantile_is_the_tabulated_one(freedom, tabulated):
    assert student_quantile(freedom) == pytest.approx(tabulated, rel=5e-4)


def test_a_difference_is_paired_by_seed():
    def runs(rewards):
        return {seed: Run({FINAL: reward}, False) for seed, reward in rewards.items()}

    results = {
        Arm("fresh", "full"): runs({0: 0.2, 1: 0.7, 2: 0.9, 3: 0.0}),
        Arm("fresh", "bf16"): runs({2: 0.6, 1: 0.5, 0: 0.1, 4: 1.0}),
    }
    radius = 4.303 * 0.1 / math.sqrt(3)
    difference = Claim("fresh", "full", "more", FINAL, "bf16").difference(results)
    assert difference == pytest.approx((0.2, 0.2 - radius, 0.2 + radius), abs=1e-3)
    assert Claim("stale", "full", "more", FINAL, "bf16").difference(results) is None


@pytest.mark.parametrize(
    ("low", "high", "more", "no_more"),
    [
        (0.01, 0.30, "reproduced", "not reproduced"),
        (-0.01, 0.30, "not decidable", "not decidable"),
        (-0.30, 0.04, "not reproduced", "reproduced"),
        (-0.30, -0.10, "not reproduced", "reproduced"),
    ],
)
def test_the_verdicts(low, high, more, no_more):
    def verdict(relation, low, high):
        return Claim("fresh", "full", relation, FINAL, "bf16").verdict(Interval((low + high) / 2, low, high))

    assert verdict("more", low, high) == verdict("less", -high, -low) == more
    assert verdict("no more", low, high) == verdict("no less", -high, -low) == no_more


def test_every_claim_is_about_arms_that_run():
    for claim in CLAIMS:
        assert {Arm(claim.regime, claim.recipe), Arm(claim.regime, claim.other)} <= set(ARMS)


def test_the_documented_replication_follows_from_its_runs():
    docs = Path(__file__).parents[2] / "docs"
    text, page = (docs / "stability-replication.csv").read_text(), (docs / "stability.md").read_text()
    results = {}
    for row in csv.DictReader(text.splitlines()):
        run = Run({figure: float(row[figure.title]) for figure in FIGURES}, row["Collapsed"] == "1")
        results.setdefault(Arm(*row["Arm"].split(".")), {})[int(row["Seed"])] = run
    assert runs_csv(results) == text
    assert arms_table(results) in page and claims_table(results, CLAIMS) in page


def test_the_documented_results_on_gsm8k_follow_from_their_runs():
    docs = Path(__file__).parents[2] / "docs"
    rows = pretrained.read_csv(docs / "stability-gsm8k.csv")
    assert pretrained.to_csv(rows) == (docs / "stability-gsm8k.csv").read_text()
    assert pretrained.results_table(rows) in (docs / "stability.md").read_text()


def test_the_simulators_mismatch_terms_are_fitted_to_those_runs():
    root = Path(__file__).parents[2]
    source = (root / "src/tools/simulator/measured.h").read_text()
    for name, value in fit(pretrained.read_csv(root / "docs/stability-gsm8k.csv")).items():
        assert f".{name} = {value:.3g}" in source


def test_tuning_sees_none_of_the_reported_rows(tmp_path):
    (tmp_path / "all").write_text("".join(f"{row}\n" for row in range(1100)))
    for is_tuning, end in ((False, 1100), (True, 588)):
        pretrained.split(tmp_path / "all", tmp_path, is_tuning)
        training, held_out = (
            (tmp_path / f"{name}.jsonl").read_text().split() for name in ("training", "held_out")
        )
        assert [*map(int, training + held_out)] == [*range(end)] and len(held_out) == 512


def test_roughness_skips_steps_without_a_gradient():
    assert roughness([1, 2, 0, 8, 2, None, 3]) == pytest.approx(1.5 * math.log(2))
    assert math.isnan(roughness([0, 1, 0]))


def test_each_job_runs_once_and_failures_are_counted(tmp_path):
    jobs = [partial(os.mkdir, tmp_path / name) for name in ("a", "b", "missing/c", "d", "e")]
    assert run_all(jobs, 2, 2, time.monotonic() + 600) == 1
    assert sorted(os.listdir(tmp_path)) == ["a", "b", "d", "e"]


def test_the_deadline_ends_a_job_that_would_not_end_and_starts_no_other(tmp_path):
    jobs = [partial(time.sleep, 10**6), partial(os.mkdir, tmp_path / "late")]
    assert run_all(jobs, 1, 1, time.monotonic() + 1) == 0
    assert not os.listdir(tmp_path)


def test_runs_on_threads_keep_the_promise_and_can_be_lengthened(tmp_path):
    start = tmp_path / "starts" / "0"
    write_description(start / "model", num_hidden_layers=2)
    for name in ("training.jsonl", "held_out.jsonl"):
        (start / name).write_text(json.dumps({"prompt": "21=", "answer": "12"}) + "\n")
    (start / "done").touch()
    arms = [Arm("fresh", "full"), Arm("stale", "bf16")]
    options = Namespace(out=tmp_path, minutes=10, processes=1, threads=2, device="cpu", starts=None)
    options.set = ["model.random_weights=true", "rl.prompts=1"]
    for options.steps in (1, 2):
        assert not any(read_results(tmp_path, arms, [0], options.steps).values())
        assert advance(options, arms, [0]) == 0
        for arm, runs in read_results(tmp_path, arms, [0], options.steps).items():
            summary = json.loads((folder_of(tmp_path, arm, 0) / "summary.json").read_text())
            assert summary["tokens_checked"] > 0 and summary["logprob_diff_max"] == 0
            assert runs[0].figures[FINAL] == summary["eval_after"]
