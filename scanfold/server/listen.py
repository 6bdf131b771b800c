"""The socket and the life of the process. It answers while the model loads, if only to say so."""

import ipaddress
import signal
import socket
import sys
import threading
from collections.abc import Callable

import uvicorn
from fastapi import FastAPI


def bound(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise OSError(f"Cannot listen on port {port} of {host} ({error.strerror}). Change --port or --host.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it; a token is a small write
    return listener


def serve(
    app: FastAPI, listener: socket.socket, start: Callable[[], str], close: Callable[[], None], has_key: bool
) -> None:
    """Until a signal. `start` loads the model and returns its memory plan."""
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False, lifespan="off"))
    (host, port, *_), failures = listener.getsockname(), list[Exception]()
    if not has_key and not ipaddress.ip_address(host).is_loopback:
        print("Warning: anyone who can reach this address can use the model. Set --api-key.", file=sys.stderr)

    def load() -> None:
        try:
            address = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
            print(f"{start()}\nReady at {address}/v1", flush=True)
        except Exception as error:
            failures.append(error)
            server.should_exit = True

    for number in signal.SIGINT, signal.SIGTERM:  # uvicorn raises the signal again once it has finished
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    threading.Thread(target=load, name="scanfold-load", daemon=True).start()
    server.run([listener])
    close()
    if failures:
        raise failures[0]
