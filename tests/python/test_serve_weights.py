"""A server as the sampler of an outside trainer."""

import os
import random
import shutil
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import quantized_folders as folders
import support
from servers import LEGACY_ROUTE, serving

import halfbyte as hb

pytestmark = LEGACY_ROUTE

PROMPT = list(range(150))  # Two full pages, for the prefix cache to hold.


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("weights") / "root"
    for name, deviation in [("first", 0.1), ("second", 0.11), ("../outside", 0.12)]:
        (root / name).mkdir(parents=True)
        support.make_model(root / name, initializer_range=deviation, max_position_embeddings=2**16)
    folders.export(root / "second", "modelopt", root / "quantized")
    return root


@pytest.fixture(scope="module")
def server(root, device):
    with serving(
        root / "first", "--device", device, "--weights-root", root, "--set=engine.kv_tokens=65536"
    ) as it:
        yield it


def load(server, path, **more):
    return server.http.post("/v1/weights", json={"path": str(path), **more})


def answer(server):
    reply = server.complete(PROMPT, seed=0, logprobs=0)
    return reply.weight_version, reply.choices[0].logprobs.token_logprobs


@pytest.mark.parametrize("name", ["second", "quantized"])
def test_new_weights_answer_as_a_fresh_engine_would(server, root, device, name):
    version = load(server, "first").json()["weight_version"]
    _, before = answer(server)
    assert load(server, name, version=version + 10).json() == {"weight_version": version + 10}
    [fresh] = hb.Policy.load(root / "second", device=device).generate([PROMPT], 16)
    assert answer(server) == (version + 10, fresh.logprobs.tolist())
    assert fresh.logprobs.tolist() != before
    assert load(server, name, version=version + 10).status_code == 400


def test_a_request_runs_on_through_an_update(server):
    with server.complete(max_tokens=60_000, ignore_eos=True, stream=True) as stream:
        versions = next(stream).choices[0].weight_versions
        new = load(server, "second").json()["weight_version"]
        while versions[-1] != new:
            versions += next(stream).choices[0].weight_versions
    assert (versions[0], versions) == (new - 1, sorted(versions))


@pytest.mark.parametrize("tensor", [None, ("BF16", np.full(64, 0x7FC0))], ids=["missing", "nan"])
def test_a_damaged_folder_changes_nothing(server, root, tensor):
    """The final norm is read after nearly everything else."""
    load(server, "first")
    before, name = answer(server), "model.norm.weight"
    folder = shutil.copytree(root / "second", root / "damaged", dirs_exist_ok=True)
    folders.edit(folder, lambda tensors: tensors.update({name: tensor}) if tensor else tensors.pop(name))
    reply = load(server, "damaged")
    assert (reply.status_code, name in reply.text) == (400, True)
    assert answer(server) == before


def test_weights_that_overflow_fail_their_requests_and_not_the_server(server, root):
    folder = shutil.copytree(root / "second", root / "huge", dirs_exist_ok=True)
    folders.edit(folder, lambda tensors: tensors.update({"model.norm.weight": ("BF16", np.full(64, 0x7F7F))}))
    assert load(server, "huge").status_code == 200
    reply = server.http.post("/v1/completions", json={"prompt": "Hi"})
    assert (reply.status_code, "NaN or Inf" in reply.text) == (500, True)
    assert load(server, "first").json()["weight_version"] == answer(server)[0]


def test_nothing_outside_the_root_is_read(server, root, device):
    outside, before = root.parent / "outside", answer(server)
    (root / f"link-{device}").symlink_to(outside)
    for path in (outside, "../outside", f"link-{device}", "../absent", "absent", "first/config.json", "a\0b"):
        assert load(server, path).json()["error"]["code"] == "not_found", path
    for name in ("model.safetensors", "config.json"):
        folder = shutil.copytree(root / "second", root / f"{device}-{name}")
        (folder / name).unlink()
        (folder / name).symlink_to(outside / name)
        assert "links to outside" in load(server, folder).text
    assert answer(server) == before


def test_weights_that_change_while_they_are_read_lose_no_request(server, root, device):
    """HALFBYTE_RELOADS lengthens it. Each reply comes whole from the weights that its version stands for."""
    dice, target = random.Random(0), root / "moving" / "model.safetensors"
    sources = ["first", "second", "quantized"]
    blobs = {name: (root / name / "model.safetensors").read_bytes() for name in sources}
    expected = {}
    for name in sources:
        load(server, name)
        version, expected[name] = answer(server)
    possible, is_done = {version: [name]}, threading.Event()

    def ask():
        replies = []
        while not is_done.is_set():
            replies.append(server.complete(PROMPT, seed=0, logprobs=0).choices[0])
        return replies

    def disturb(how, other, delay):
        time.sleep(delay)
        if how == "remove":
            shutil.rmtree(target.parent)
        elif how == "cut":
            os.truncate(target, len(blobs[other]) // 8)
        else:  # As `cp` does.
            target.write_bytes(blobs[other])

    outcomes = Counter()
    with ThreadPoolExecutor(5) as pool:
        clients = [pool.submit(ask) for _ in range(4)]
        try:
            for _ in range(int(os.environ.get("HALFBYTE_RELOADS", 12))):
                name, how = dice.choice(sources), dice.choice(["rewrite", "cut", "remove"])
                other = {"first": "second", "second": "first"}.get(name, name)
                shutil.copytree(root / name, target.parent, dirs_exist_ok=True)
                disturbing = pool.submit(disturb, how, other, dice.uniform(0, 0.1))
                reply = load(server, "moving")
                disturbing.result()
                outcomes[reply.status_code, "changed while" in reply.text] += 1
                if reply.status_code == 200:
                    version = reply.json()["weight_version"]
                    possible[version] = [name, other] if how == "rewrite" else [name]
                assert server.http.get("/health").json()["weight_version"] == version
        finally:
            is_done.set()
        replies = [reply for client in clients for reply in client.result()]
    print(dict(outcomes), len(replies), "replies")
    assert {status for status, _ in outcomes} <= {200, 400, 404}
    assert replies and all(reply.finish_reason in ("stop", "length") for reply in replies)
    assert answer(server)[1] in [expected[name] for name in possible[version]]
    for reply in replies:
        if len(versions := set(reply.weight_versions)) == 1:
            assert reply.logprobs.token_logprobs in [expected[name] for name in possible[versions.pop()]]


def test_a_plain_server_refuses_weights_that_were_trained_under_a_calibrated_rounding(root, server, tmp_path):
    support.train(root / "first", tmp_path, steps=1, set={"recipe.calibration_tokens": 256})
    shutil.copytree(tmp_path / "model", root / "calibrated", dirs_exist_ok=True)
    before, reply = answer(server), load(server, "calibrated")
    assert reply.status_code == 400 and "calibrated rounding" in reply.text
    assert answer(server) == before


def test_an_adapter_is_swapped_in(root, server, device):
    for seed, name in enumerate(["one", "two"]):
        support.make_adapter(root / "first", root / name, seed)
    support.make_adapter(root / "first", root / "wide", rank=9)
    support.make_adapter(root / "second", root / "alien")
    assert "holds an adapter" in load(server, "one").text

    def expected(name):
        (completion,) = hb.Policy.load(root / name, device=device).generate([PROMPT], 16)
        return completion.logprobs.tolist()

    with serving(root / "one", "--device", device, "--weights-root", root) as adapted:
        assert answer(adapted) == (0, expected("one"))
        for name, fault in [
            ("wide", "must be the same"),
            ("alien", "was trained on"),
            ("first", "no adapter"),
        ]:
            reply = load(adapted, name)
            assert reply.status_code == 400 and fault in reply.text
        assert load(adapted, "two").json() == {"weight_version": 1}
        assert answer(adapted) == (1, expected("two")) != (1, expected("one"))
