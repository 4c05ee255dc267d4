"""A tiny model, and the gradients that one process gives it on whole steps. For ranks to match."""

import torch
from torch.nn import functional

from tokenreel import Loader

VOCABULARY = 261
# Each has accumulation, a ramp, and a short last step. Amendments add a quarantine.
RAMPED = {
    "seq_len": 24,
    "global_batch_size": 4,
    "sources": ["tiny"],
    "schedule": [{"step": 1, "global_batch_size": 8}],
    "on_exhausted": "stop",
}
RUNS = {
    "packed": RAMPED,
    "masked": RAMPED | {"document_mask": True},
    "documents": RAMPED | {"layout": "documents", "document_mask": True, "seq_len": 20},
    "bestfit": RAMPED | {"layout": "bestfit"},
}
QUARANTINE = [("tiny", 1), ("tiny", 4)]


def make_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Embedding(VOCABULARY, 4), torch.nn.Linear(4, VOCABULARY))


def summed_loss(logits, batch):
    targets = functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def trained_alone(dataset, options, model, logits=None, quarantine=(), learning_rate=1.0):
    """The weights after plain SGD on each whole step's mean loss, which torch itself takes."""
    loader = Loader(dataset, **options, world_size=1)
    if quarantine:
        loader.amend(quarantine=quarantine)
    optimizer = torch.optim.SGD(model.parameters(), learning_rate)
    for batch in loader.forever():
        scores = logits(model, batch) if logits else model(batch["input_ids"])
        targets = batch["labels"][:, 1:].flatten()
        if (targets != -100).any():
            functional.cross_entropy(scores[:, :-1].flatten(0, 1), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
    return flat(model.parameters())


def assert_same(weights, expected):
    torch.testing.assert_close(weights, expected, rtol=1e-4, atol=2e-5)
