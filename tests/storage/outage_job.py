"""One rank of the job in test_outage.py. It trains for a while, and writes down what it saw."""

import itertools
import json
import sys
from pathlib import Path

import numpy as np
import torch.distributed as dist

import shardfeed as sf

STEPS_INTO_THE_THIRD_EPOCH = 3


def tokenizer(text, language):
    if "unspeakable" in text:
        raise ValueError("no ids for this")
    return list(text.encode())


def main(url, options, resume):
    dist.init_process_group("gloo")
    data = sf.utterances(url, tokenizer=tokenizer, storage_options=options)
    fields = ["mel", "labels", "utterance_ids", "scored"]
    mix = sf.mix({"speech": data})
    loader = sf.Loader(mix, 4, fields=fields, shuffle="local", skip_bad=not resume)

    def train(batches):
        seen = []
        for batch in batches:
            positions = [None] * dist.get_world_size()
            dist.all_gather_object(positions, loader.position)
            assert len(set(positions)) == 1
            assert np.isfinite(np.asarray(batch["mel"])).all()
            seen += zip(batch["utterance_ids"], batch["scored"].tolist(), strict=True)
        return seen

    if resume:
        loader.load_state_dict(json.loads(Path("state.json").read_text()), changed=["speech"])
        epochs = [train(loader)]
    else:
        epochs = [train(loader)]
        Path("outage").touch()
        epochs += [train(loader), train(itertools.islice(loader, STEPS_INTO_THE_THIRD_EPOCH))]
        if dist.get_rank() == 0:
            Path("state.json").write_text(json.dumps(loader.state_dict()))
    report = {"epochs": epochs, "bad": loader.stats()["bad_samples"]}
    Path(f"{dist.get_rank()}.json").write_text(json.dumps(report))
    loader.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]), sys.argv[3] == "resume")
