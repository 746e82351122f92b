"""A user's loss and distillation match autograd, and SFT matches TRL's trainer."""

import numpy as np
import pytest
import tiny_models
import torch
import transformers
from support import read_rows, supervise, with_template

import halfbyte as hb

PLAIN_SGD = {"optimizer.kind": "sgd", "optimizer.clip_norm": 0}


def gradients_of(model):
    return tiny_models.by_checkpoint_name((name, p.grad) for name, p in model.named_parameters())


def test_a_step_on_a_users_loss(tmp_path):
    def loss_of(log_probs):
        return sum(
            (each.exp().sum() - 0.1 * n) ** 2 + each.mean() * (-1) ** n for n, each in enumerate(log_probs)
        )

    model = tiny_models.make("qwen3_moe")
    model.save_pretrained(tmp_path)
    learner = hb.Learner.load(tmp_path, "fp32", set={"optimizer.epsilon": 1e-4})
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, betas=(0.9, 0.98), eps=1e-4, weight_decay=0)
    start, (prompts, completions) = learner._engine.masters(), tiny_models.batch()

    loss_of(tiny_models.log_probs(model, prompts, completions, 0.7)).backward()
    scores = [torch.tensor(each, requires_grad=True) for each in learner.score(prompts, completions, 0.7)]
    loss_of(scores).backward()
    for part in (slice(2), slice(2, None)):
        learner.backward(prompts[part], completions[part], [-each.grad for each in scores[part]], 0.7)
    gradients = tiny_models.worst(
        tiny_models.relative_errors(learner._engine.gradients(), gradients_of(model))
    )

    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
    optimizer.step()
    assert learner.step(1e-3)["grad_norm"] == pytest.approx(norm, rel=1e-4)
    ours, theirs = (
        {name: values - start[name] for name, values in side.items()}
        for side in (learner._engine.masters(), tiny_models.by_checkpoint_name(model.named_parameters()))
    )
    update = tiny_models.worst(tiny_models.relative_errors(ours, theirs))
    print(gradients, update)
    assert gradients[0] < 1e-4 and update[0] < 1e-3


def test_a_step_of_distillation(tmp_path):
    student, teacher = tiny_models.make("qwen3_moe"), tiny_models.make("llama", hidden_size=96)
    student.save_pretrained(tmp_path / "student")
    teacher.save_pretrained(tmp_path / "teacher")
    before = tiny_models.by_checkpoint_name(student.named_parameters())
    flags = {"recipe": "fp32", "steps": 1, "prompts": 3, "group": 2, "max_tokens": 9, "lr": 1.0}
    settings = PLAIN_SGD | {"log.samples": 3, "engine.micro_batch_tokens": 20, "sampling.temperature": 0.7}
    prompts, out = [[1, 2, 3], [4], [5, 6]], tmp_path / "run"
    rows = supervise(
        "distill",
        tmp_path / "student",
        out,
        teacher=tmp_path / "teacher",
        data=prompts,
        set=settings,
        **flags,
    )

    kls = []
    for group in read_rows(out / "samples.jsonl"):
        for completion in group["completions"]:
            tokens = torch.tensor([group["prompt"] + completion])
            p, q = (
                m(tokens).logits[0, len(group["prompt"]) - 1 : -1].log_softmax(-1) for m in (student, teacher)
            )
            kls.append((p.exp() * (p - q.detach())).sum(-1))
    loss = torch.cat(kls).mean()
    loss.backward()
    assert rows[0]["loss"] == pytest.approx(loss.item(), rel=1e-5) and rows[0]["tokens_checked"] == 0
    after = tiny_models.by_checkpoint_name(tiny_models.load(out / "model").named_parameters())
    moved = {name: before[name] - after[name] for name in before}
    error = tiny_models.worst(tiny_models.relative_errors(moved, gradients_of(student)))
    print(error)
    assert error[0] < 1e-3


def test_sft_has_the_losses_of_trls_trainer(tiny_model, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    template = (
        "{% for m in messages %}[{{ m.role }}]{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
        "{{ eos_token }}{% endgeneration %}{% else %}{{ m.content }}{% endif %}.{% endfor %}"
        "{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    model = with_template(tiny_model, tmp_path / "model", template)
    turns = [
        {"role": role, "content": f"{role[0]} {3**n}"} for n in range(12) for role in ("user", "assistant")
    ]
    rows = [{"messages": turns[2 * n : 2 * n + 2 + 2 * (n % 3)]} for n in range(9)]
    settings = {
        "rl.shuffle": False,
        "optimizer.beta2": 0.999,
        "optimizer.decay": "linear",
        "eval.source": rows[7:],
    }
    flags = {"recipe": "fp32", "epochs": 2, "prompts": 3, "lr": 1e-3}
    ours = supervise("sft", model, tmp_path / "run", data=rows[:7], set=settings, **flags)

    config = trl.SFTConfig(
        output_dir=tmp_path / "trl",
        assistant_only_loss=True,
        num_train_epochs=2,
        per_device_train_batch_size=3,
        learning_rate=1e-3,
        train_sampling_strategy="sequential",
        router_aux_loss_coef=0.0,
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = trl.SFTTrainer(
        tiny_models.load(model),
        config,
        train_dataset=datasets.Dataset.from_list(rows[:7]),
        eval_dataset=datasets.Dataset.from_list(rows[7:]),
        processing_class=transformers.AutoTokenizer.from_pretrained(model),
    )
    trainer.train()
    theirs = [row["loss"] for row in trainer.state.log_history if "loss" in row] + [
        trainer.evaluate()["eval_loss"]
    ]
    losses = [row["loss"] for row in [*ours, read_rows(tmp_path / "run" / "eval.jsonl")[-1]]]
    print("largest difference", np.abs(np.subtract(losses, theirs)).max())
    assert len(losses) == 7 and losses[-2] < losses[0] - 0.5
    np.testing.assert_allclose(losses, theirs, atol=1e-3)
