"""Trains a small GPT on token shards, with attention kept inside documents.

    torchrun --nproc-per-node 2 examples/train_gpt.py openwebtext/train.bin --eos 50256 --out run

Stop it at any time and start it again, on any number of processes that divides the global batch.
It goes on from its last checkpoint, with the samples that an unbroken run would have seen.

    torchrun --nproc-per-node 2 examples/train_gpt.py recipe.yaml --out run

With a config (docs/guides/recipes.md), that sets the data, the context and the batch size, and a
step is one batch on each process. Between two starts, fold_to may grow and sources may be extended.
"""

import argparse
import contextlib
import json
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

import shardfeed as sf

FIELDS = ("lm", "position_ids", "document_ids", "num_targets", "source_ids", "sample_ids")


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, vocab_size: int, seq_len: int, width: int, layers: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(seq_len, width)
        self.blocks = nn.ModuleList(Block(width, max(1, width // 64)) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocab_size, bias=False))

    def forward(self, batch: dict[str, Any]) -> torch.Tensor:
        """The loss, summed over the batch's targets. They come shifted already."""
        documents = batch["document_ids"]
        mask = (documents[:, None, :, None] == documents[:, None, None, :]).tril()
        x = self.tokens(batch["input_ids"]) + self.positions(batch["position_ids"])
        for block in self.blocks:
            x = block(x, mask)
        logits = self.head(x).flatten(0, 1)
        return F.cross_entropy(logits, batch["targets"].flatten(), reduction="sum")


def over_ranks(value: float, device: torch.device) -> float:
    total = torch.tensor(value, dtype=torch.float64, device=device)
    if dist.is_initialized():
        dist.all_reduce(total)
    return total.item()


def accumulate(model: nn.Module, batches: list[dict[str, Any]], device: torch.device) -> float:
    """Backpropagate the mean loss of a global batch, however it is divided, and return it."""
    targets = over_ranks(sum(batch["num_targets"] for batch in batches), device)
    world_size, total = dist.get_world_size() if dist.is_initialized() else 1, 0.0
    for batch in batches:
        quiet = dist.is_initialized() and batch is not batches[-1]
        with model.no_sync() if quiet else contextlib.nullcontext():
            loss = model(batch) / targets
            (loss * world_size).backward()  # DDP divides gradients by the world size
        total += loss.item()
    return over_ranks(total, device)


@torch.no_grad()
def validate(model: GPT, loader: sf.Loader, device: torch.device) -> float:
    """Unshuffled, the loader gives each sample once; the rows that fill it up score nothing."""
    loss, targets = 0.0, 0
    for batch in loader:
        loss += model(batch).item()
        targets += batch["num_targets"]
    return over_ranks(loss, device) / over_ranks(targets, device)


class Data(NamedTuple):
    """The loaders, and what the training loop must know of them."""

    loader: sf.Loader
    validation: sf.Loader | None
    micro_steps: int
    seq_len: int  # the longest context that the run can reach


def from_config(args: argparse.Namespace, device: torch.device) -> Data:
    loader = sf.load(args.data, fields=FIELDS, device=device)
    seq_len = loader.batch(0)["input_ids"].numel() // loader.batch_size  # however it is folded
    return Data(loader, None, 1, seq_len)


def from_shards(args: argparse.Namespace, device: torch.device) -> Data:
    corpus = sf.tokens(
        args.data, split=args.split, eos=args.eos, bos=args.bos, vocab_size=args.vocab_size
    )
    parts = corpus.split(train=99, val=1)
    settings = {"batch_size": args.micro_batch, "fields": FIELDS, "device": device}
    loader = sf.Loader(parts["train"].windows(args.seq_len), seed=args.seed, **settings)
    validation = sf.Loader(parts["val"].pack(args.seq_len), shuffle=False, **settings)
    micro_steps, rest = divmod(args.global_batch, args.micro_batch * loader.world_size)
    if rest:
        raise SystemExit("--global-batch must be a multiple of --micro-batch times the processes.")
    return Data(loader, validation, micro_steps, args.seq_len)


def train(args: argparse.Namespace, device: torch.device) -> None:
    configured = args.data.endswith((".yaml", ".yml"))
    loader, validation, micro_steps, seq_len = (from_config if configured else from_shards)(
        args, device
    )
    torch.manual_seed(args.seed)
    gpt = GPT(args.vocab_size, seq_len, args.width, args.layers).to(device)
    optimizer = torch.optim.AdamW(gpt.parameters())
    saved = {"model": gpt, "optimizer": optimizer, "loader": loader}
    checkpoint = args.out / "checkpoint.pt"
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, map_location=device).items():
            saved[name].load_state_dict(state)
    model = nn.parallel.DistributedDataParallel(gpt) if dist.is_initialized() else gpt

    stream = loader.stream()
    done = loader.batches_done if configured else loader.position // args.global_batch
    if configured and loader.epoch > 0:  # a recipe is one epoch
        return
    for step in range(done + 1, args.steps + 1):
        batches = [next(stream) for _ in range(micro_steps)]
        record = {"step": step, "loss": accumulate(model, batches, device)}
        nn.utils.clip_grad_norm_(gpt.parameters(), 1.0)
        decay = (1 + math.cos(math.pi * step / args.steps)) / 2
        optimizer.param_groups[0]["lr"] = args.lr * min(step / 10, 0.1 + 0.9 * decay)
        optimizer.step()
        optimizer.zero_grad()

        last = step == args.steps or (configured and loader.epoch > 0)
        saves = last or step % args.save_every == 0
        if saves and validation is not None:
            record["val_loss"] = validate(gpt, validation, device)
        rows = {
            name: torch.cat([batch[field] for batch in batches]).tolist()
            for name, field in (("sources", "source_ids"), ("samples", "sample_ids"))
        }
        with open(args.out / f"rank{loader.rank}.jsonl", "a") as log:
            print(json.dumps(record | rows), file=log)
        if loader.rank == 0:  # every rank's loader has the same state
            if saves:
                states = {name: part.state_dict() for name, part in saved.items()}
                torch.save(states, checkpoint.with_suffix(".tmp"))
                checkpoint.with_suffix(".tmp").replace(checkpoint)
            print("  ".join(f"{name} {value:g}" for name, value in record.items()), flush=True)
        if last:
            break


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", help="a file, folder, glob or Megatron prefix; or a YAML config")
    parser.add_argument("--out", type=Path, required=True, help="for checkpoints and logs")
    parser.add_argument("--split", help="the word in the names of the files to use")
    parser.add_argument("--eos", type=int, help="the id that ends each document")
    parser.add_argument("--bos", type=int, help="the id that begins each document")
    parser.add_argument("--lr", type=float, default=1e-3, help="default: %(default)s")
    for name, default in {
        "vocab-size": 50304,
        "seq-len": 256,
        "global-batch": 16,
        "micro-batch": 4,
        "width": 128,
        "layers": 4,
        "steps": 500,
        "save-every": 100,
        "seed": 0,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(args, device)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
