"""serve and builder."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from click import Choice, argument, option

from tokenreel.cli import options
from tokenreel.cli.help import command
from tokenreel.errors import UsageError
from tokenreel.extras import needs

if TYPE_CHECKING:
    from tokenreel.wire.serving import Endpoint


def _service(default: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """The flags of both services. The command gets `root` and a checked `endpoint`."""

    def decorate(service: Callable[..., None]) -> Callable[..., None]:
        @argument("root")
        @option(
            "--listen",
            metavar="HOST:PORT",
            default=default,
            show_default=True,
            help="Port 0 picks a free one.",
        )
        @option("--http", metavar="HOST:PORT", help="Serve /metrics, and a data server's web page.")
        @option("--insecure", is_flag=True, help="Listen beyond loopback with no token or TLS.")
        @options.secured
        @functools.wraps(service)
        def run(
            listen: str,
            http: str | None,
            insecure: bool,
            security: options.FindSecurity,
            **rest: Any,
        ) -> None:
            from tokenreel.wire.logs import log_as_json
            from tokenreel.wire.serving import Endpoint

            endpoint = Endpoint(listen, http, security(), insecure)
            endpoint.check()
            log_as_json()
            service(endpoint=endpoint, **rest)

        return run

    return decorate


@command("data --listen 127.0.0.1:50051 --http 127.0.0.1:9090")
@_service("127.0.0.1:50051")
@option("--workers", type=options.POSITIVE, default=1, help="Processes that share the port.")
@option(
    "--max-streams", type=options.POSITIVE, default=4096, show_default=True, help="For each worker."
)
@option(
    "--verify",
    type=Choice(["size", "sha256"]),
    default="size",
    help="Also check each whole file by this before its first use.",
)
@option("--allow", type=options.PATH, multiple=True, help="A folder that imports may point into.")
@option("--cache", type=options.PATH, help="If ROOT is a URL: a folder for what is fetched.")
@option("--cache-size", default="100GB", show_default=True, help="The most that it may hold.")
def serve(
    root: str,
    endpoint: "Endpoint",
    workers: int,
    max_streams: int,
    verify: str,
    allow: tuple[Path, ...],
    cache: Path | None,
    cache_size: str,
) -> None:
    """Run a data server. Each folder under ROOT, a folder or a bucket's URL, is a dataset."""
    from tokenreel.dataserver.remote_root import RemoteRoot
    from tokenreel.dataserver.root import Root
    from tokenreel.dataserver.service import DataService
    from tokenreel.store.remote.cache import cache_in
    from tokenreel.wire.workers import serve_in_workers

    if ("://" in root) != bool(cache):
        raise UsageError("a bucket is served through a cache. Give a URL and --cache, or neither.")
    if cache:
        datasets: Root | RemoteRoot = RemoteRoot(root, cache_in(cache, cache_size))
    else:
        datasets = Root(Path(root), allow, hash_first=verify == "sha256")
    make = functools.partial(DataService, datasets, max_streams)
    serve_in_workers(make, endpoint, workers, _announce)


@command("data --allow /corpora")
@_service("127.0.0.1:50052")
@option("--allow", multiple=True, help="A folder or URL prefix that builds may read. Repeatable.")
@option("--recipe", type=options.PATH, help="Start this recipe at once.")
@option("--out", metavar="NAME", help="That recipe's dataset; its file's name by default.")
@options.workers
@options.scheduler
@option("--store", metavar="URL|DIR", help="Restore each dataset from under here, and save it.")
def builder(
    root: str,
    endpoint: "Endpoint",
    allow: tuple[str, ...],
    recipe: Path | None,
    out: str | None,
    **resources: Any,
) -> None:
    """Run a builder service. It makes datasets under ROOT, a folder or a bucket's URL."""
    if not allow:
        raise UsageError("the builder may read nothing. Name its inputs' folder with --allow.")
    if out and not recipe:
        raise UsageError("--out names the dataset of --recipe. Give both, or neither.")
    with needs("build"):
        from tokenreel.builder.access import Access
        from tokenreel.builder.recipe import load_recipe
        from tokenreel.builder.run import Resources
        from tokenreel.builder.service.handlers import BuilderService
        from tokenreel.builder.service.jobs import Jobs
    from tokenreel.wire import serving

    with contextlib.closing(Jobs(root, Access(allow), Resources(**resources))) as jobs:
        if recipe:
            checked, base = load_recipe((), recipe, {})
            jobs.start(out or recipe.stem, checked, str(base), force=False)
        serving.serve(BuilderService(jobs), endpoint, _announce)


def _announce(endpoint: "Endpoint") -> None:
    print(f"listening on {endpoint.listen}", flush=True)
    if endpoint.http:
        print(f"http on {endpoint.http}", flush=True)
