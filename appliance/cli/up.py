"""Assembles the daemon. Only this module names the console."""

import contextlib
import logging
import os
import sys
from typing import Annotated, Literal

import typer

import webui
from appliance.home import DEFAULT_HOST, DEFAULT_PORT, Home, keep_key, key_from_environment, write_line
from appliance.services import Services
from appliance.store import Store
from appliance.web.app import create_app
from appliance.web.server import listen, local_url, serve
from appliance.workers.process import ProcessRuntime
from engine.errors import MoeboxError


def up(
    host: Annotated[
        str, typer.Option(help="The address to listen on. 0.0.0.0 opens it to the network.")
    ] = DEFAULT_HOST,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The port to listen on. 0 takes a free one.")
    ] = DEFAULT_PORT,
    runtime: Annotated[Literal["auto", "docker", "process"], typer.Option(help="What starts workers.")] = "auto",
) -> None:
    if runtime == "docker":
        raise MoeboxError("this version cannot run workers in Docker", "use --runtime process")
    home = Home.from_environment()
    with home.claim(), contextlib.closing(Store(home.store_file)) as store, listen(host, port) as listener:
        _log_to_stderr()
        given_key = key_from_environment()
        key, session_secret = given_key or keep_key(home.key_file), keep_key(home.session_file)
        url = local_url(listener)

        def announce() -> None:
            write_line(home.address_file, url)
            print(f"Moebox is up. Open the console at {url}/")
            if given_key:
                print("Log in with the key in MOEBOX_API_KEY.")
            elif sys.stdout.isatty():  # anywhere else, the key would end up in a log
                print(f"Log in with the key {key} (kept in {home.key_file}).")
            else:
                print(f"Log in with the key in {home.key_file}")
            print(f"OpenAI clients use {url}/v1 and the same key. Ctrl-C stops Moebox.", flush=True)

        with contextlib.closing(Services(home, store, ProcessRuntime(home.sockets))) as services:
            app = create_app(services, key, session_secret)
            webui.register(app, services)
            serve(app, listener, announce)
    os._exit(0)  # a normal exit would wait for the threads that hold open streams


def _log_to_stderr() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("appliance").setLevel(logging.INFO)
