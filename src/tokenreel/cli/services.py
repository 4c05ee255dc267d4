"""serve and builder."""

import functools
from pathlib import Path

from click import argument, command, option

from tokenreel.cli import options
from tokenreel.errors import UsageError
from tokenreel.extras import needs

_root = argument("root", type=options.PATH)
_listen = functools.partial(
    option, "--listen", metavar="HOST:PORT", show_default=True, help="Port 0 picks a free one."
)


@command()
@_root
@_listen(default="127.0.0.1:50051")
def serve(root: Path, listen: str) -> None:
    """Run a data server. Each folder under ROOT is a dataset."""
    from tokenreel.dataserver.service import serve_data

    serve_data(root, listen, _announce)


@command()
@_root
@_listen(default="127.0.0.1:50052")
@option("--allow", multiple=True, help="A folder or hf:// prefix that builds may read. Repeatable.")
@option("--recipe", type=options.PATH, help="Start this recipe at once.")
@option("--out", metavar="NAME", help="That recipe's dataset; its file's name by default.")
@options.workers
def builder(
    root: Path,
    listen: str,
    allow: tuple[str, ...],
    recipe: Path | None,
    out: str | None,
    workers: int | None,
) -> None:
    """Run a builder service. It makes datasets under ROOT."""
    if not allow:
        raise UsageError("the builder may read nothing. Name its inputs' folder with --allow.")
    if out and not recipe:
        raise UsageError("--out names the dataset of --recipe. Give both, or neither.")
    with needs("build"):
        from tokenreel.builder.access import Access
        from tokenreel.builder.jobs import Jobs
        from tokenreel.builder.recipe import load_recipe
        from tokenreel.builder.service import serve_builds

    jobs = Jobs(root, Access(allow), workers)
    if recipe:
        checked, base = load_recipe((), recipe, {})
        jobs.start(out or recipe.stem, checked, str(base), force=False)
    serve_builds(jobs, listen, _announce)


def _announce(address: str) -> None:
    print(f"listening on {address}", flush=True)
