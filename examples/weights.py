#!/usr/bin/env python3
"""Trains distilgpt2, and updates three servers after each step. The third is tensor-parallel."""

import contextlib
import multiprocessing

import torch
from tqdm import tqdm
from transformers import AutoModelForCausalLM

import ferrywire

torch.set_num_threads(1)
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
prompt, fork = torch.tensor([[464, 25585, 1364, 262, 35994]]), multiprocessing.get_context("fork")
answers, pipes = fork.SimpleQueue(), fork.Pipe()


def serve(trainer: str, rank: int, ranks: int) -> None:
    def gather(layer: torch.nn.Module, inputs: object, half: torch.Tensor) -> torch.Tensor:
        pipes[rank].send(half.numpy())
        return torch.cat([half, torch.tensor(pipes[rank].recv())][:: -1 if rank else 1], dim=-1)

    engine, shards = ferrywire.Engine(), {}
    for path, layer in model.requires_grad_(False).named_modules():
        if ranks == 2 and hasattr(layer, "nf"):  # Keep half of each linear layer's columns.
            layer.nf //= 2
            layer.register_forward_hook(gather)
            for name, it in layer.named_parameters(path):
                shards[name] = ferrywire.Shard(it.shape, start=(0, rank * layer.nf)[-it.dim() :])
                it.data = it.chunk(2, dim=-1)[rank].contiguous()
    weights = engine.register_tensors(model.state_dict(), writable=False, shards=shards)
    subscription = engine.connect(trainer).subscribe("weights", weights, relay=True)
    with contextlib.suppress(ferrywire.Closed):
        while subscription.receive():
            answers.put(model(prompt).logits.numpy())


engine, optimizer = ferrywire.Engine(), torch.optim.SGD(model.parameters(), lr=0.01)
weights = engine.register_tensors(model.state_dict(), name="weights", writable=False)
for place in [(0, 1), (0, 1), (0, 2), (1, 2)]:
    fork.Process(target=serve, args=(engine.address, *place), daemon=True).start()
broadcast = engine.broadcast(weights)
broadcast.wait_for(4, timeout=60)
for step in (1, 2, 3):
    model(prompt, labels=prompt).loss.backward()
    with weights.update(version=step):
        optimizer.step()
    optimizer.zero_grad()
    with tqdm(total=100, desc=f"version {step}", unit="%") as bar:
        sent = broadcast.send(progress=lambda done, total: bar.update(100 * done // total - bar.n))
    assert not sent.failed, sent
    logits = model(prompt).logits.detach()
    assert all(logits.allclose(torch.tensor(answers.get()), atol=1e-4) for _ in sent.updated)
    print(f"version {step}: {len(sent.updated)} of 4 ranks give the trainer's logits")
broadcast.close()
