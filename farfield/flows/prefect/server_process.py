"""A Prefect server on loopback, as a child process: `SOCKET_DESCRIPTOR ephemeral|full`."""

import socket
import sys

from farfield._utils.children import end_with_parent

if __name__ == "__main__":
    end_with_parent()

    import uvicorn
    from prefect.server.api.server import create_app

    app = create_app(ephemeral=sys.argv[2] == "ephemeral", final=True)
    config = uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=1)
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
