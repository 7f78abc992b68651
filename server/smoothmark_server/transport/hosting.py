"""Running an ASGI app on a socket, in the foreground or from a thread."""

import gc
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from starlette.types import ASGIApp

from smoothmark_server.transport.connections import MAX_CONNECTIONS, LimitedHttpProtocol
from smoothmark_shared import defaults
from smoothmark_shared.errors import InputError

KEEP_ALIVE_SECONDS = 75  # Longer than clients' idle timeouts, so that the client closes a connection first.
THREAD_SHUTDOWN_SECONDS = 5  # Short, because a caller that exits the `with` block needs no more responses.


class _UvicornServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, shutdown_seconds: int) -> None:
        config = uvicorn.Config(
            app,
            lifespan="on",
            http=LimitedHttpProtocol,
            ws="none",
            log_level="warning",
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=shutdown_seconds,
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Close connections with an incomplete request body first, so that they do not delay the shutdown."""
        for connection in list(self.server_state.connections):
            if getattr(getattr(connection, "cycle", None), "more_body", False):
                connection.transport.close()
        await super().shutdown(sockets)


def bind_socket(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise InputError(f"cannot listen on {host}:{port}: {error.strerror}") from error
    return listener


def get_base_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


def exit_on_sigterm() -> None:
    """Handle SIGTERM during start-up. As PID 1 of a container, a process ignores signals that have no handler."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))


def _raise_open_file_limit() -> None:
    """A proxied request takes two file descriptors, and the usual soft limit is 1,024."""
    if sys.platform != "win32":
        import resource

        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        required_limit = (
            3 * MAX_CONNECTIONS if hard_limit == resource.RLIM_INFINITY else min(3 * MAX_CONNECTIONS, hard_limit)
        )
        if 0 <= soft_limit < required_limit:
            resource.setrlimit(resource.RLIMIT_NOFILE, (required_limit, hard_limit))


def run_until_stopped(app: ASGIApp, listener: socket.socket, shutdown_seconds: int) -> None:
    """Serve until SIGTERM or Ctrl-C, then finish the requests in flight."""
    server = _UvicornServer(app, shutdown_seconds)
    # Covers the time before uvicorn installs this handler itself, and the signal that it raises again after draining.
    signal.signal(signal.SIGTERM, server.handle_exit)
    _raise_open_file_limit()
    # Freeze the objects of imported libraries, because a full collection that traverses them stalls every client.
    gc.collect()
    gc.freeze()
    server.run([listener])


@contextmanager
def run_in_thread(app: ASGIApp, host: str = defaults.HOST, port: int = 0) -> Iterator[str]:
    """Serve `app` and yield its base URL. The thread has a separate event loop, so the caller may be running one."""
    server = _UvicornServer(app, THREAD_SHUTDOWN_SECONDS)
    with bind_socket(host, port) as listener:
        listener.listen()
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield get_base_url(listener)
        finally:
            server.should_exit = True
            thread.join()
