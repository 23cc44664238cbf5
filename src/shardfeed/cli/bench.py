"""`shardfeed bench`: how fast the loader is on the user's own shards."""

from typing import Any

from shardfeed._display import amount, byte_size, counted, duration
from shardfeed.cli.output import say, show_facts, show_json
from shardfeed.datasets.inspector import Units
from shardfeed.inspection.measuring import measure_speed
from shardfeed.inspection.target import Target


def bench(target: Target, seconds: float = 3.0, as_json: bool = False) -> None:
    """Measure the loader's speed, start-up and memory on your data.

    It draws one rank's batches as fast as they come. Unless told otherwise, they are shuffled and
    hold 32 x 2,048 tokens or 120,000 frames.

      shardfeed bench fineweb/ --split train --bos 50256 --fields packed
      shardfeed bench mel/manifest.parquet --frame-budget 1200000 --threads 8 --device cuda

    Args:
        seconds: How long to draw batches.
    """
    result = measure_speed(target, max(seconds, 0.01))
    if as_json:
        show_json(result)
    else:
        _show(target.name, result, target.kind.units)


def _show(name: str, result: dict[str, Any], units: Units) -> None:
    unit, rate = result["unit"], result[f"{result['unit']}_per_second"]
    if budget := result["frame_budget"] or result["token_budget"]:
        shape = f"up to {budget:,} {unit}"
    else:
        width = f"x {result['seq_len']:,} tokens" if result["seq_len"] else f"{units.item}s"
        shape = f"{result['batch_size']:,} {width}"
    order = {True: "shuffled", False: "in order", "local": "shuffled locally"}[result["shuffle"]]
    audio = f" ({duration(rate / units.per_second)} of audio a second)" if units.per_second else ""
    threads = counted(result["threads"], "reading thread")
    facts = {
        "batch": f"{shape}, {order}, {result['padding']:.1%} padding",
        "fields": ", ".join(result["fields"]),
        f"{unit}/s": amount(rate) + audio,
        "batches/s": f"{result['batches_per_second']:,.1f}",
        "start-up": f"{result['first_batch_seconds']:.3f} s to the first batch, "
        f"{result['open_seconds']:.3f} s of it to open the data",
        "memory": f"{byte_size(result['peak_memory_bytes'])} at its peak, "
        f"{byte_size(result['added_memory_bytes'])} more than before",
        "native path": f"{result['instruction_set']}, {threads}",
    }
    show_facts(name, facts)
    if result["epochs"] > 1:
        say(
            f"It went through the data {result['epochs']:,.0f} times in {result['seconds']:.1f} s, "
            "so this is the speed from a warm cache."
        )
