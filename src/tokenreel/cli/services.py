"""serve and builder."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tokenreel.errors import UsageError
from tokenreel.extras import needs

_Root = Annotated[Path, Argument(metavar="ROOT", help="Each folder under it is a dataset.")]
_Listen = Annotated[str, Option(metavar="HOST:PORT", help="Port 0 picks a free one.")]


def serve(root: _Root, listen: _Listen = "127.0.0.1:50051") -> None:
    """Run a data server."""
    from tokenreel.dataserver.service import serve_data

    serve_data(root, listen, _announce)


def builder(
    root: _Root,
    listen: _Listen = "127.0.0.1:50052",
    allow: Annotated[
        list[str] | None,
        Option(metavar="PLACE", help="A folder or hf:// prefix that builds may read. Repeatable."),
    ] = None,
    recipe: Annotated[Path | None, Option(help="Start this recipe at once.")] = None,
    out: Annotated[
        str | None, Option(metavar="NAME", help="Its dataset; the recipe's file name by default.")
    ] = None,
    workers: Annotated[
        int | None, Option(min=1, help="Processes to use; one a core by default.")
    ] = None,
) -> None:
    """Run a builder service."""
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
