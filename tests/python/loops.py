"""Answers the engine's RL loop by hand, which fixes the timing of an asynchronous run."""

from support import open_engine

from halfbyte import _core


def open_loop(model, settings, prompts=1000, device="cpu"):
    base = {"engine.device": device, "rl.shuffle": False, "rl.group": 2, "optimizer.lr": 1e-3}
    engine = open_engine(model, base | {"sampling.ignore_eos": True} | settings, training=True)
    return _core.Loop(engine, _core.Curriculum(prompts, 2))


def updates(loop, length=lambda ticket: 1, withheld=()):
    """Yields each update's events. The groups in `withheld` are never rewarded."""
    while True:
        events = loop.step()
        for wanted in events.wanted:
            loop.begin_all(wanted.ticket, [1, wanted.prompt % 256], [length(wanted.ticket)] * 2)
        for turn in events.turns:
            if turn.ticket not in withheld:
                loop.finish(turn.ticket, turn.sample, turn.sample)
        if events.update:
            yield events
        if events.done or events.idle:
            return
