"""`disagg plan` and `disagg launch`."""

import base64
import getpass
import hashlib
import json
import os
import shlex
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlsplit

import typer

from launcher.cli.applied_file import remember_admin_key
from launcher.cli.options import ConfigFile, JsonFlag, deployment_options
from launcher.config.access import KEY_VARIABLE, read_certificate
from launcher.config.deployment import DeploymentConfig, load_config, read_config, with_flags
from launcher.config.parsing import Overrides
from launcher.planning import ResolvedConfig, plan_json, plan_table, resolve
from launcher.planning.resolution import safety_notes
from launcher.processes import STOP_SIGNALS, Stopped, shell_status
from launcher.text import note

if TYPE_CHECKING:
    from launcher.supervisor.deployment import Deployment


@deployment_options
def plan(overrides: Overrides, config: ConfigFile = None, as_json: JsonFlag = False) -> None:
    """Show which GPUs each instance gets. Starts nothing and loads no weights."""
    print_plan(dry_run(load_config(config, overrides)), as_json=as_json)


def dry_run(config: DeploymentConfig) -> ResolvedConfig:
    if config.address is None:
        return resolve(config, trust_hardware=True)
    from launcher.ray.cluster import cluster_inventory  # imports Ray, which is slow

    return resolve(config, trust_hardware=True, inventory=cluster_inventory(config.address))


def print_plan(resolved: ResolvedConfig, *, as_json: bool = False, more: dict[str, object] | None = None) -> None:
    """The plan on stdout, and its notes on stderr. `more` is added to the JSON."""
    for text in resolved.notes:
        note(f"note: {text}")
    if as_json:
        print(json.dumps(plan_json(resolved) | (more or {})))
    else:
        print(plan_table(resolved))


@deployment_options
def launch(
    overrides: Overrides,
    config: ConfigFile = None,
    detached: Annotated[bool, typer.Option("--detach", help="Run in the background once ready.")] = False,
    dry: Annotated[
        bool, typer.Option("--dry-run", help="Print the plan and any vLLM commands; start nothing.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Serve a model until Ctrl-C."""
    from_file = read_config(config)
    settings = with_flags(from_file, overrides)
    if dry:
        _print_dry_run(dry_run(settings), as_json)
        return
    ready_pipe = _fork_daemon() if detached else None  # must come before anything starts a thread

    from launcher.supervisor.deployment import launched

    ready = False
    try:
        with launched(settings, from_file.api_key) as deployment:
            remember_admin_key(deployment.context.record, from_file)
            if not detached:
                deployment.log_echo.start()
            print(_ready_json(deployment) if as_json else _ready_text(deployment, detached), flush=True)
            if ready_pipe is not None:
                _leave_terminal(ready_pipe, deployment.context.record.write_private("launcher.stderr", b""))
            ready = True
            with suppress(Stopped):
                deployment.wait()
    except Stopped:
        # After the deployment was ready, this is a second signal that cut the drain short, which is a normal exit.
        if not ready:
            raise


def _print_dry_run(resolved: ResolvedConfig, as_json: bool) -> None:
    from launcher.supervisor.backends import backend_of

    commands = backend_of(resolved).preview_commands()
    listed = [{"name": name, "command": command.words, "env": command.env} for name, command in commands.items()]
    print_plan(resolved, as_json=as_json, more={"commands": listed} if listed else None)
    if not as_json:
        for name, command in commands.items():
            print(f"\n{name}:\n{command}")


def _fork_daemon() -> int:
    """Forks, and returns a pipe in the child only.

    The child keeps the terminal while it starts, to show its progress and errors. The parent exits with 0 when the
    child writes to the pipe, or with the child's status if it ends first.
    """
    read_end, write_end = os.pipe()
    child = os.fork()
    if child == 0:
        os.close(read_end)
        os.setsid()
        return write_end

    os.close(write_end)
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: os.kill(child, signal.SIGTERM))
    if os.read(read_end, 1):
        os._exit(0)
    _, wait_status = os.waitpid(child, 0)
    os._exit(shell_status(wait_status))


def _leave_terminal(ready_pipe: int, output_path: Path) -> None:
    """Redirects the standard streams, and lets the parent exit."""
    with open(os.devnull) as null, output_path.open("a") as output:
        os.dup2(null.fileno(), 0)
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    try:
        os.write(ready_pipe, b"!")
    except BrokenPipeError:
        sys.exit("The command that launched this was killed before it was ready.")
    os.close(ready_pipe)


def _ready_json(deployment: "Deployment") -> str:
    context = deployment.context
    addresses = {"url": deployment.url, "port": context.record.port, "dashboard": context.dashboard}
    return json.dumps(plan_json(deployment.resolved) | addresses | {"ssl_certfile": context.config.ssl_certfile})


def _ready_text(deployment: "Deployment", detached: bool) -> str:
    config = deployment.resolved.config
    port = deployment.context.record.port
    rows = {"API": f"{deployment.url}/v1"}
    if deployment.context.dashboard:
        token_file = deployment.dashboard_token
        token_command = f"cat {shlex.quote(str(token_file))}" if token_file else "ray get-auth-token"
        rows["Dashboard"] = deployment.context.dashboard
        rows["  sign in"] = f"with the token from: {token_command}"
    elif config.dashboard and config.address is None:
        rows["Dashboard"] = "none, as Ray could not start it. It needs: pip install 'ray[default]'"
    if "SSH_CONNECTION" in os.environ:
        urls = [urlsplit(url) for url in (deployment.url, deployment.context.dashboard) if url]
        forwards = " ".join(f"-L {url.port}:{url.netloc}" for url in urls)
        rows["SSH tunnel"] = f"ssh -N {forwards} {getpass.getuser()}@{socket.gethostname()}"
    rows["Try"] = _example_request(deployment)
    rows["Watch"] = f"disagg status --watch --port {port}"
    rows["Stop"] = f"disagg down --port {port}" if detached else "Ctrl-C"

    lines = [f"{name:<11}{value}" for name, value in rows.items()]
    return "\n".join(lines + safety_notes(config))


def _example_request(deployment: "Deployment") -> str:
    config = deployment.resolved.config
    body = {"model": deployment.resolved.served_model_name, "prompt": "The capital of France is", "max_tokens": 16}
    words = ["curl", shlex.quote(f"{deployment.url}/v1/completions")]
    if config.ssl_certfile:
        # The certificate may be self-signed, or lack this address. So curl checks the server's public key instead.
        words.append(f"--insecure --pinnedpubkey {_public_key_pin(config.ssl_certfile)}")
    if config.api_key:
        key = f"${KEY_VARIABLE}" if len(config.api_key) == 1 else f"$(printenv {KEY_VARIABLE} | head -1)"
        words.append(f"--noproxy '*' -H \"Authorization: Bearer {key}\"")
    return " ".join([*words, "-H 'Content-Type: application/json' -d", shlex.quote(json.dumps(body))])


def _public_key_pin(certfile: str) -> str:
    from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

    public_key = read_certificate(certfile).public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    return "sha256//" + base64.b64encode(hashlib.sha256(public_key).digest()).decode()
