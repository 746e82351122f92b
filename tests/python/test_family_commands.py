"""Each command takes Qwen3.5, Gemma 3 and gpt-oss, and runs the policy that was trained."""

import json
from functools import partial

import numpy as np
import pytest
import support
from commands import halfbyte
from servers import LEGACY_ROUTE, serving
from stateful_models import make_stateful_model

import halfbyte as hb

PROMPT = "A prompt that is longer than the window of forty tokens."


def result_of(*arguments, **flags):
    done = halfbyte(*arguments, *(f"--{k.replace('_', '-')}={v}" for k, v in flags.items()), "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module", params=["qwen3_5_moe_text", "gemma3_text", "gpt_oss"])
def base(request, tmp_path_factory):
    return make_stateful_model(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return support.write_rows(tmp_path_factory.mktemp("data") / "prompts.jsonl", support.PROMPTS[:4])


@pytest.fixture(scope="module")
def trained(base, device, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    support.train(base, out, device=device, steps=2)
    return out / "model"


@pytest.fixture(scope="module")
def run_on(trained, device):
    return partial(result_of, model=trained, device=device)


def complete(model, device):
    (completion,) = hb.Policy.load(model, device=device).generate([PROMPT], 16)
    return completion.tokens, completion.logprobs.tolist()


def test_generate(run_on, trained, device):
    (drawn,) = run_on("generate", PROMPT, max_tokens=16)["completions"]
    assert (drawn["tokens"], np.float32(drawn["logprobs"]).tolist()) == complete(trained, device)


@LEGACY_ROUTE
def test_serve(trained, device):
    with serving(trained, "--device", device, "--set=engine.kv_tokens=4096") as server:
        (choice,) = server.complete(PROMPT, seed=0, max_tokens=16, logprobs=0).choices
    assert (choice.token_ids, choice.logprobs.token_logprobs) == complete(trained, device)


@pytest.mark.parametrize("layout", ["hf", "modelopt", "compressed-tensors"])
def test_export(run_on, trained, data, device, layout, tmp_path):
    run_on("export", format=layout, data=data, max_tokens=8, out=tmp_path)
    assert complete(tmp_path, device) == complete(trained, device)


def test_an_adapter_is_trained_and_exported(base, device, tmp_path):
    support.train(base, tmp_path / "run", device=device, steps=2, lora=4)
    adapter = tmp_path / "run/model"
    result_of("export", model=adapter, format="peft", device=device, out=tmp_path / "peft")
    assert complete(tmp_path / "peft", device) == complete(adapter, device) != complete(base, device)


def test_eval(run_on, data, tmp_path):
    result = run_on("eval", "--compare", data=data, reward=support.LOW_TOKENS, max_tokens=8, out=tmp_path)
    assert (result["recipe"], result["bf16"]["recipe"]) == ("nvfp4", "bf16")
    assert 0 < result["reward"] < 1 and 0 < result["kl_from_bf16"] < 1


def test_audit(run_on, data):
    kl = {name: row["kl"] for name, row in run_on("audit", data=data, tokens=256)["recipes"].items()}
    assert kl["bf16"] == 0 < kl["mxfp8"] < kl["nvfp4"]


def test_plan(run_on, device):
    plan = run_on("plan", max_tokens=64)
    assert plan["on_gpu"] == (device == "cuda")
    assert "nvfp4" in {line["precision"] for line in plan["lines"]}


def test_simulate(base):
    result = result_of("simulate", model=base, steps=2)
    assert len(result["history"]) == 2 and result["tokens_per_second"] > 0
