"""A corpus with fields, and its documents read back one by one."""

import json
import random

import tokenreel
from tests.support import make_texts


def make_records():
    rng = random.Random(0)
    return {
        name: [
            {
                "id": f"{name}-{i}",
                "text": text,
                "score": rng.choice([1, 2, 3.5, 4, 5, None]),
                "meta": {"language": rng.choice(["de", "en", "fr"])},
            }
            for i, text in enumerate(make_texts(count, name))
        ]
        for name, count in (("prose", 90), ("code", 50))
    }


def write_records(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def build_web(top, records, **options):
    sources = {
        name: {"inputs": write_records(top / f"{name}.jsonl", own), "weight": weight}
        for (name, own), weight in zip(records.items(), (2, 1), strict=True)
    }
    recipe = {"tokenizer": "bytes", "sources": sources, "validation": 0.2, "unit_bytes": 2048}
    options = {"fields": "score,meta.language", "workers": 1, "progress": False} | options
    tokenreel.build(recipe=recipe, out=top / "root" / "web", **options)
    return top / "root" / "web"


def rows(dataset, sql, **options):
    return [tuple(row.values()) for row in tokenreel.query(dataset, sql, **options).to_pylist()]


def contents(path):
    """Each split's documents in order, as (origin, tokens)."""
    dataset = tokenreel.open_dataset(path)
    return {
        (source, split): [
            (origin, tokens.tolist())
            for origin, tokens in zip(
                dataset.origins(source, split), dataset.documents(source, split), strict=True
            )
        ]
        for source, splits in dataset.info.sources.items()
        for split in splits
    }


def ids_in(path, source="prose", split="train"):
    return [origin.id for origin in tokenreel.open_dataset(path).origins(source, split)]


def delivered(loader):
    """Trains to the loader's end. Gives each piece of a document that came, with its step."""
    steps = sorted({batch.step for batch in loader.forever()})
    return [
        (step, row, piece)
        for step in steps
        for row in loader.explain(step).rows
        for piece in row.pieces
        if not piece.quarantined
    ]
