"""A Prefect server on loopback, as a child process: `PORT ephemeral|full`."""

import sys

from farfield._utils.children import end_with_parent

if __name__ == "__main__":
    end_with_parent()

    import uvicorn
    from prefect.server.api.server import create_app

    app = create_app(ephemeral=sys.argv[2] == "ephemeral", final=True)
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="error", timeout_graceful_shutdown=1)
