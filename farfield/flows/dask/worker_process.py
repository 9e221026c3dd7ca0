"""A Dask worker on loopback, as a child process: `SCHEDULER GPUS [MODULE ...]`."""

import asyncio
import contextlib
import importlib
import sys

from farfield._utils.children import end_with_parent


async def _work(scheduler: str, gpus: int) -> None:
    import dask.config
    from distributed import Worker

    from farfield.flows.dask import security

    dask.config.set(security.CONFIG)
    # One task at a time, with BLAS or torch threads within it. The steps bound their own memory.
    worker = Worker(
        scheduler,
        nthreads=1,
        memory_limit=0,
        host="127.0.0.1",
        protocol="tls",
        security=security.from_environment(),
        dashboard_address="127.0.0.1:0",
        resources={"GPU": gpus} if gpus else None,
    )
    async with worker:
        worker.http_server.stop()
        await worker.finished()


if __name__ == "__main__":
    end_with_parent()
    for module in sys.argv[3:]:
        with contextlib.suppress(Exception):  # the step that needs it reports the fault
            importlib.import_module(module)
    asyncio.run(_work(sys.argv[1], int(sys.argv[2])))
