"""Trains under accelerate or the Hugging Face Trainer in real processes, and prints the samples that each run got.

Usage: python accelerate_run.py accelerate|trainer, in a folder with a.npz. The ranks are forked, to import only once.
"""

import itertools
import json
import os
import sys
from pathlib import Path

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader, IterableDataset

from batchloom import Loader, NPZDataset, StreamingDataset

if sys.argv[1] == "trainer":
    from transformers import Trainer, TrainingArguments


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.seen = []

    def forward(self, i):
        self.seen.append(i.tolist())
        return {"loss": (self.weight * i).mean()}


def own_loop(resumes):
    accelerator = Accelerator(cpu=True)
    loader = Loader(NPZDataset("a.npz"), global_batch_size=6, device=accelerator.device)
    model = Model()
    prepared, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters()), loader)
    accelerator.register_for_checkpointing(loader)
    if resumes:
        accelerator.load_state("state")
    while loader.epoch < 2:
        for batch in loader:
            accelerator.backward(prepared(**batch)["loss"])
            optimizer.step()
            if len(model.seen) == 6 and not resumes:
                accelerator.save_state("state")
    return model.seen


class Wrapper(IterableDataset):
    def __init__(self, stream):
        self.stream, self.length = stream, len(stream)

    def __len__(self):
        return self.length

    def __iter__(self):
        return iter(self.stream)


def prepared_streams(_):
    """What each way to prepare one gives, or its error."""
    dataset = NPZDataset("a.npz")
    ways = [(StreamingDataset(dataset), dispatch, workers) for dispatch in (True, False) for workers in (0, 2)]
    ways += [(StreamingDataset(dataset, rank=0, world_size=2), True, 0), (Wrapper(StreamingDataset(dataset)), False, 0)]
    results = []
    for stream, dispatch, workers in ways:
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=dispatch))
        loader = accelerator.prepare(DataLoader(stream, 3, num_workers=workers))
        try:
            results.append([len(loader), [batch["i"].tolist() for batch in loader]])
        except ValueError as error:
            results.append(str(error))
    return results


def under_trainer(run):
    kind, checkpoint = run

    class LoaderTrainer(Trainer):
        def get_train_dataloader(self):
            return Loader(self.train_dataset, batch_size=self.args.train_batch_size, seed=self.args.seed)

        def get_resumed_dataloader(self, dataloader, num_batches):
            return dataloader.skip_batches(num_batches)

    options = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "use_cpu": True}
    arguments = TrainingArguments(kind, num_train_epochs=2, save_steps=3, disable_tqdm=True, **options)
    model = Model()
    if kind == "loader":
        trainer = LoaderTrainer(model, arguments, train_dataset=NPZDataset("a.npz"))
    else:
        trainer = Trainer(model, arguments, train_dataset=StreamingDataset(NPZDataset("a.npz")))
    trainer.train(resume_from_checkpoint=checkpoint and f"{kind}/{checkpoint}")
    return model.seen


def as_rank(rank, world_size, function, argument):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    os.environ.update(LOCAL_WORLD_SIZE=str(world_size), ACCELERATE_USE_CPU="true")
    Path(f"{rank}.json").write_text(json.dumps(function(argument)))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def on_ranks(world_size, function, argument):
    torch.multiprocessing.start_processes(as_rank, (world_size, function, argument), world_size, start_method="fork")
    return [json.loads(Path(f"{rank}.json").read_text()) for rank in range(world_size)]


if __name__ == "__main__":
    if sys.argv[1] == "trainer":
        runs = [
            on_ranks(2, under_trainer, run) for run in itertools.product(["loader", "stream"], [None, "checkpoint-3"])
        ]
    else:
        runs = [on_ranks(2, own_loop, False), on_ranks(3, own_loop, True)]
        runs += zip(*on_ranks(2, prepared_streams, None), strict=True)
    print(json.dumps(runs))
