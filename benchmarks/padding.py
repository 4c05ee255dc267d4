"""The padding of each layout, counted in the batches of a real epoch."""

import tokenreel
from benchmarks.measure import Bench
from benchmarks.reading import SEQ_LEN


def bench_padding(bench: Bench) -> None:
    print(f"\nPadding over one epoch of 32 x {SEQ_LEN}")
    for title, options in {
        "bestfit": {"layout": "bestfit"},
        "documents": {"layout": "documents"},
        "documents, bucket_steps=32": {"layout": "documents", "bucket_steps": 32},
    }.items():
        with tokenreel.Loader(
            bench.dataset, seq_len=SEQ_LEN, global_batch_size=32, device="numpy", **options
        ) as loader:
            masks = (batch["attention_mask"] for batch in loader)
            real, slots = map(sum, zip(*((mask.sum(), mask.size) for mask in masks), strict=True))
        print(f"{title:32}{1 - real / slots:8.2%}")
