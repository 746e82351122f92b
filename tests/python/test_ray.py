"""Runs on real Ray, across test hosts, with real faults. HALFBYTE_LONG=1 adds those that take minutes."""

import json
import os
import re
import resource
import signal
import sys

import pytest
import support
from hosts import PORT, Hosts, wait_for
from test_cluster import MANY_PROMPTS, assert_every_prompt_once

import halfbyte as hb

long = pytest.mark.skipif(os.environ.get("HALFBYTE_LONG") != "1", reason="takes minutes; set HALFBYTE_LONG=1")

TIMEOUT = 30 if os.environ.get("HALFBYTE_LONG") == "1" else 8
CLUSTER = {
    "cluster.address": f"{Hosts.address(0)}:{PORT}",
    "cluster.samplers": 2,
    "cluster.trainers": 2,
    "cluster.timeout": TIMEOUT,
    "engine.threads": 1,
    "rl.shuffle": False,
    "log.samples": 100,
    "run.save_every": 4,
}


class Run:
    """`halfbyte`, on the head."""

    def __init__(self, hosts, folder, *arguments, settings, under=()):
        self.hosts, self.out, self._log, self._result = (
            hosts,
            folder / "run",
            folder / "log",
            folder / "result",
        )
        flags = [f"--set={key}={value}" for key, value in settings.items()]
        with self._log.open("w") as log, self._result.open("w") as result:
            command = [
                sys.executable,
                "-m",
                "halfbyte",
                *arguments,
                *flags,
                "--device=cpu",
                f"--out={self.out}",
                "--json",
            ]
            self.process = hosts.popen(0, *under, *command, stdout=result, stderr=log)

    @property
    def log(self):
        return self._log.read_text()

    def until(self, condition, what):
        def is_met():
            has_ended = self.process.poll() is not None
            result = condition()
            assert result or not has_ended, f"the run ended before {what}:\n{self.log}"
            return result

        return wait_for(is_met, what)

    def hear(self, pattern, times=1):
        return self.until(lambda: re.findall(pattern, self.log)[times - 1 :], pattern)

    def steps(self):
        metrics = self.out / "metrics.jsonl"
        return metrics.read_text().count("\n") if metrics.exists() else 0

    def go_on(self, steps):
        goal = self.steps() + steps
        self.until(lambda: self.steps() >= goal, f"step {goal}")

    def pid_of(self, role, host=None):
        """Of the one that joined last."""
        address = r"\S+" if host is None else Hosts.address(host)
        return int(self.hear(rf"{role} \d+ on {address} \(pid (\d+)\) has joined")[-1])

    def end(self, status=0):
        self.until(lambda: self.process.poll() is not None, "its end")
        assert self.process.returncode == status, self.log
        return json.loads(self._result.read_text()) if status == 0 else None


def tiny_run(model, folder, *flags):
    data = support.write_rows(folder / "data.jsonl", MANY_PROMPTS * 20)
    return [
        "train",
        f"--model={model}",
        f"--data={data}",
        f"--reward={support.LOW_TOKENS}",
        *support.SMALL_FLAGS,
        *flags,
    ]


def start(hosts, cpus):
    """`cpus` is by host. They share a folder, so nodes that start together may name their sockets alike."""
    for host, count in ({0: 0} | cpus).items():
        assert hosts.start_ray(host, count).wait() == 0


def suffer_faults(run, steps_between):
    """Host 1 has the trainers and a sampler, and host 2 the other sampler."""
    hosts = run.hosts
    run.pid_of("sampler", 2)
    run.go_on(steps_between)
    hosts.signal(run.pid_of("sampler", 1), signal.SIGKILL)
    run.hear(rf"sampler \d+ on {Hosts.address(1)} .* is lost")
    run.hear(r"sampler .* has joined", 3)
    run.go_on(steps_between)

    hosts.set_link(2, "down")
    run.hear(rf"sampler \d+ on {Hosts.address(2)} .* is lost")
    run.go_on(2)
    hosts.set_link(2, "up")
    run.go_on(steps_between)

    run.until(lambda: any(run.out.glob("checkpoints/*/manifest.json")), "a checkpoint")
    hosts.signal(run.pid_of("trainer"), signal.SIGKILL)
    run.hear(r"trainer \d .* is lost")
    run.hear("resuming from")


def assert_sound(run, staleness):
    rows = support.read_rows(run.out / "metrics.jsonl")
    summary = json.loads((run.out / "summary.json").read_text())
    assert [row["step"] for row in rows] == list(range(1, summary["steps"] + 1))
    assert summary["logprob_diff_max"] == 0 and summary["tokens_checked"] > 0
    assert summary["staleness_max"] == staleness and summary["restarts"] == 1
    assert_every_prompt_once(run.out)
    return rows, summary


def test_a_run_survives_a_killed_sampler_a_cut_link_and_a_killed_trainer(tiny_model, tmp_path):
    with Hosts(3) as hosts:
        start(hosts, {1: 3, 2: 1})
        arguments = tiny_run(tiny_model, tmp_path, "--steps=10000", "--max-staleness=1")
        run = Run(hosts, tmp_path, *arguments, settings=CLUSTER)
        suffer_faults(run, 4)
        run.go_on(8)
        run.process.send_signal(signal.SIGTERM)
        run.end(-signal.SIGTERM)
    rows, _ = assert_sound(run, staleness=1)
    assert sum(row["turns_reissued"] for row in rows) > 0


def test_a_private_cluster_gives_the_local_bytes_and_leaves_nothing_running(tiny_model, tmp_path):
    arguments = tiny_run(tiny_model, tmp_path)
    with Hosts(1) as hosts:
        summary = Run(hosts, tmp_path, *arguments, "--ray=local", "--samplers=2", settings={}).end()
        wait_for(lambda: not hosts.processes(0), "Ray to stop")
    assert summary["finished"] and summary["restarts"] == 0
    support.train(tiny_model, tmp_path / "local", data=tmp_path / "data.jsonl")
    assert support.weights(tmp_path / "run") == support.weights(tmp_path / "local")


def test_an_address_where_nothing_listens_is_refused(tiny_model, tmp_path):
    with Hosts(1) as hosts:
        run = Run(hosts, tmp_path, *tiny_run(tiny_model, tmp_path), settings=CLUSTER)
        run.end(2)
    assert f"cannot join Ray at {Hosts.address(0)}:{PORT}" in run.log and not run.out.exists()


@long
def test_a_folder_that_the_trainers_cannot_see_is_refused(tiny_model, tmp_path):
    (tmp_path / "run").mkdir()
    unshared = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', tmp_path / "run"]
    with Hosts(1) as hosts:
        start(hosts, {0: 4})
        run = Run(hosts, tmp_path, *tiny_run(tiny_model, tmp_path), settings=CLUSTER, under=unshared)
        run.end(2)
    assert f"cannot see {run.out}" in run.log


@long
def test_a_trainer_that_cannot_write_leaves_the_last_good_checkpoint(tiny_model, tmp_path):
    arguments = tiny_run(tiny_model, tmp_path, "--steps=10000", "--ray=local", "--trainers=2")
    with Hosts(1) as hosts:
        run = Run(hosts, tmp_path, *arguments, settings={"run.save_every": 2})
        run.until(lambda: any(run.out.glob("checkpoints/*/manifest.json")), "a checkpoint")
        resource.prlimit(run.pid_of("trainer"), resource.RLIMIT_FSIZE, (2**16,) * 2)
        run.end(2)
    newest = max(run.out.glob("checkpoints/*/manifest.json")).parent
    assert "safetensors: cannot write it" in run.log and f"--resume continues from {newest}" in run.log
    steps = run.steps() + 1
    assert hb.train(out=run.out, resume=True, ray="", steps=steps)["steps"] == steps


@long
def test_samplers_that_keep_dying_end_the_run(tiny_model, tmp_path):
    arguments = tiny_run(tiny_model, tmp_path, "--steps=10000", "--ray=local")
    with Hosts(1) as hosts:
        run = Run(hosts, tmp_path, *arguments, settings={"cluster.max_restarts": 0})
        hosts.signal(run.pid_of("sampler"), signal.SIGKILL)
        run.end(2)
    assert "more than cluster.max_restarts allows" in run.log and "Traceback" not in run.log


@long
@pytest.mark.parametrize("staleness", [0, 2])
def test_the_demo_learns_through_every_fault(tmp_path, staleness):
    with Hosts(3) as hosts:
        start(hosts, {1: 3})
        run = Run(
            hosts, tmp_path, "demo", f"--max-staleness={staleness}", settings=CLUSTER | {"run.save_every": 10}
        )
        run.go_on(10)
        assert hosts.start_ray(2, 1).wait() == 0  # Only now is there room for the second sampler.
        suffer_faults(run, 15)
        run.end()
    rows, summary = assert_sound(run, staleness)
    print({name: summary[name] for name in ("eval_before", "eval_after", "tokens_checked")})
    assert rows[0]["samplers"] == 1 and max(row["samplers"] for row in rows) == 2
    assert summary["finished"] and summary["eval_after"] > summary["eval_before"] + 0.25


@long
def test_trainers_on_two_hosts_survive_a_hung_sampler_and_a_cut_between_them(tiny_model, tmp_path):
    with Hosts(4) as hosts:
        start(hosts, {1: 1, 2: 1})
        arguments = tiny_run(tiny_model, tmp_path, "--steps=10000")
        run = Run(
            hosts, tmp_path, *arguments, settings=CLUSTER | {"cluster.samplers": 1, "cluster.timeout": 8}
        )
        assert run.pid_of("trainer", 1) and run.pid_of("trainer", 2)
        assert hosts.start_ray(3, 1).wait() == 0
        run.go_on(4)
        hosts.signal(run.pid_of("sampler"), signal.SIGSTOP)
        run.hear("sampler .* has not answered")
        run.go_on(8)
        hosts.set_link(2, "down")
        run.hear(r"trainer \d .* is lost")
        hosts.set_link(2, "up")
        run.hear("resuming from")
        run.go_on(8)
        run.process.send_signal(signal.SIGTERM)
        run.end(-signal.SIGTERM)
    assert_sound(run, staleness=0)


@long
def test_weights_larger_than_the_object_store_still_arrive(tmp_path, monkeypatch):
    model = support.make_model(tmp_path / "model", vocab_size=400_000)
    monkeypatch.setenv("RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES", str(80 * 2**20))
    arguments = [*tiny_run(model, tmp_path), "--steps=1", "--ray=local", "--set=run.save_checkpoints=false"]
    with Hosts(1) as hosts:
        run = Run(hosts, tmp_path, *arguments, settings={})
        summary = run.end()
    assert summary["finished"] and summary["logprob_diff_max"] == 0
    assert "object store holds" in run.log
