"""`shardfeed check-gpu`: whether batches reach this machine's GPU intact and in time."""

import tempfile
from pathlib import Path

import numpy as np

from shardfeed._checks import integer
from shardfeed._display import counted, percent
from shardfeed.cli.output import say, show_facts, show_json
from shardfeed.inspection.delivery import check_delivery
from shardfeed.inspection.target import Target


def check_gpu(
    target: Target | None = None,
    device: str = "cuda",
    steps: int = 320,
    step_seconds: float = 0.02,
    as_json: bool = False,
) -> None:
    """Check that a busy GPU gets the same batches as the CPU, and how long it waits for them.

    Matrix products stand in for a model. Without PATH, it reads made-up tokens. It exits with 1 if
    any batch differs.

      shardfeed check-gpu
      shardfeed check-gpu data.yaml --device cuda:1 --step-seconds 0.3

    Args:
        device: The device to check.
        steps: How many batches to compare.
        step_seconds: How long a step keeps the device busy.
    """
    with tempfile.TemporaryDirectory(prefix="shardfeed-") as folder:
        if target is None:
            path = Path(folder, "tokens.npy")
            np.save(path, np.random.default_rng(0).integers(1000, size=1 << 22, dtype=np.uint16))
            target = Target([str(path)], {"eos": 0, "fields": "packed"})
        result = check_delivery(target, device, integer("--steps", steps), step_seconds)
    if as_json:
        show_json(result)
    else:
        wrong, waited, step = result["wrong"], result["wait_seconds"], result["step_seconds"]
        facts = {
            "batches": f"{steps:,}, of which {len({one['step'] for one in wrong}):,} differ",
            "a step": f"{step * 1000:,.1f} ms",
            "waiting": f"{waited * 1000:,.3f} ms of it ({percent(waited / step)})",
        }
        show_facts(result["device"], facts)
        if wrong:
            say(
                f"The device got {counted(len(wrong), 'wrong array')}, first {wrong[0]['field']} "
                f"of step {wrong[0]['step']:,}. Train with device='cpu' and move batches yourself."
            )
    if result["wrong"]:
        raise SystemExit(1)
