"""Drives whichever release it runs under. Each line of input is a job, and gets one of JSON."""

import itertools
import json
import sys

import tokenreel


def read(dataset, steps=12, amend=None, **arguments):
    """Use a loader in every way that release 0.1 has."""
    with tokenreel.Loader(dataset, **arguments, device="numpy") as loader:
        batches = list(itertools.islice(loader.forever(), 3))
        if amend:
            skip = amend.get("skip") and range(*amend["skip"])
            loader.amend(**amend | {"skip": skip})
        batches += itertools.islice(loader.forever(), steps - 3)
        row = loader.explain(2).rows[0]
        return {
            "batches": [described(batch) for batch in batches],
            "state": loader.state_dict(),
            "fingerprint": loader.info.fingerprint,
            "tokenizer": len(loader.tokenizer_json()),
            "rows": list(loader.row_ids(0)),
            "digest": loader.digest(range(9)),
            "text": [piece.text for piece in row.pieces],
            "places": [p.step for p in loader.locate(row.pieces[0].document)[0].places],
        }


def described(batch):
    names = "step cursor ends_step loss_tokens sources row_ids lengths digest documents"
    values = batch | {name: getattr(batch, name) for name in names.split()}
    return {key: v.tolist() if hasattr(v, "tolist") else v for key, v in values.items()}


def build(**arguments):
    return str(tokenreel.build(**arguments, progress=False))


def where():
    return tokenreel.__file__


def answer(job, **arguments):
    try:
        return json.loads(json.dumps(globals()[job](**arguments)))
    except tokenreel.TokenreelError as error:
        return {"error": f"{type(error).__name__}: {error}"}


if __name__ == "__main__":
    for line in sys.stdin:
        print(json.dumps(answer(**json.loads(line))), flush=True)
