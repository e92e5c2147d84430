"""API keys and TLS files: how they are given and checked, and where our own clients send a key."""

import json
import os
import resource
import shlex
import stat
from contextlib import suppress
from pathlib import Path

import pytest

from launcher import endpoint
from launcher.cli import changes
from launcher.cli.applied_file import differences, keys_to_apply, unapplied_variable_note
from launcher.config.deployment import DeploymentConfig, load_config
from launcher.config.settings import flat_settings, public_value
from launcher.supervisor.changes import Change
from launcher.supervisor.record import LaunchRecord, all_records
from tests.certificates import self_signed
from tests.fake_server import disagg, fake_server  # noqa: F401
from tests.launcher.bench.test_bench import SMALL, stream
from tests.launcher.config.test_from_vllm import parse  # noqa: F401
from topology.errors import Refused

# ruff: noqa: F811
BENCH = ("bench", "--requests", 1, "--warmup", 0, *SMALL, "--url")


@pytest.fixture(autouse=True)
def own_state(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.delenv("DISAGG_API_KEY", raising=False)


@pytest.mark.parametrize(
    ("line", "variable", "keys"),
    [
        ("--api-key b --api-key=a", "", ["b", "a"]),
        ("org/model --api-key b a --api_key c --port 1", None, ["b", "a", "c"]),
        ("--api-key b a --model org/model", None, ["b", "a"]),
        ("--api-key b org/model", None, ["b"]),
        ("--api-key b keys.yaml", None, ["b"]),
        ("keys.yaml", None, ["007", "x,y"]),
        ("keys.yaml", 'a, b;c:"é" [d]', ['a, b;c:"é" [d]']),
        ("", "b\r\na\r\n", ["b", "a"]),
        ("--api-key-env OTHER", "stale", ["other"]),
    ],
)
def test_keys_keep_their_order_from_every_source(parse, monkeypatch, line, variable, keys):
    Path("keys.yaml").write_text("api-key: [007, 'x,y']")
    monkeypatch.setenv("OTHER", "other")
    if variable is not None:
        monkeypatch.setenv("DISAGG_API_KEY", variable)
    config = parse(line)
    assert (config.api_key, config.model) == (keys, "org/model" if "org/" in line else None)


@pytest.mark.parametrize(
    ("source", "value", "words"),
    [
        *(("variable", value, "a key is empty") for value in ("", " ", "\nhunter2", "hunter2\n\n")),
        *(("flags", value, "a key is empty") for value in ("--api-key ''", "--api-key hunter2 --api-key=")),
        *(("file", value, "a key is empty") for value in ("", "''", "null", "[]", "[hunter2, ' ']", "[hunter2, ~]")),
        ("variable", "hunter2\x1b", "no header can carry"),
        ("variable", "hunter2\udcff", "no header can carry"),
        ("file", r'"hunter2\nb"', "no header can carry"),
        pytest.param("file", "hunter2" * 2000, "no header can carry", id="too long"),
        ("file", "{hunter2: a}", "a list of keys"),
        ("flags", "--api-key hunter2 --api-key hunter2", "given twice"),
        ("flags", "config.yaml --api-key a hunter2", "may be a key or the model"),
        ("flags", "--api-key-env hunter2", "a variable that is set"),
    ],
)
def test_an_unusable_key_is_refused_and_not_quoted(parse, monkeypatch, source, value, words):
    Path("config.yaml").write_text(f"port: 1\napi_key: {value if source == 'file' else 'a'}")
    if source == "variable":
        monkeypatch.setenv("DISAGG_API_KEY", value)
    error = parse(value if source == "flags" else "config.yaml")
    assert error.startswith("2 ") and words in error and "hunter2" not in error


def test_a_config_can_require_a_key(disagg, tiny):
    result = disagg("launch", tiny("llama"), "--require-api-key")
    assert result.status == 2 and "requires an API key" in result.err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--ssl-keyfile a.key", "needs --ssl-certfile"),
        ("--ssl-certfile none.crt --ssl-keyfile a.key", "none.crt is not a file that you can read"),
        ("--ssl-certfile a.crt --ssl-keyfile .", "is not a file that you can read"),
        ("--ssl-certfile a.crt --ssl-keyfile locked.key", "is encrypted"),
        ("--ssl-certfile a.crt --ssl-keyfile b.key", "does not belong"),
        ("--ssl-certfile a.key --ssl-keyfile a.crt", "must hold a PEM certificate"),
        ("--ssl-certfile a.crt", "either the same file or --ssl-keyfile"),
        ("blank.yaml", "ssl_certfile: should have at least 1 character"),
    ],
)
def test_tls_files_are_checked_before_anything_starts(disagg, tiny, tmp_path, flags, words):
    for name, passphrase in (("a", None), ("b", None), ("locked", b"x")):
        self_signed(tmp_path, name, passphrase)
    Path("blank.yaml").write_text("port: 0\nssl_certfile:")
    result = disagg("launch", "--model", tiny("llama"), *shlex.split(flags))
    assert result.status == 2 and words in result.err and not all_records()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--host ::1", []),
        ("--host 0.0.0.0", ["Anyone who can reach", "no TLS"]),
        ("--host 127.example.invalid --api-key k", ["no TLS"]),
        ("--host :: --api-key k --ssl-certfile both.pem", []),
        ("--load-format dummy", ["weights are random"]),
        ("-- --load_format=dummy", ["weights are random"]),
    ],
)
def test_a_plan_notes_an_open_api_and_random_weights(disagg, tmp_path, flags, expected):
    Path("both.pem").write_text("".join(path.read_text() for path in self_signed(tmp_path)))
    plan = disagg("plan", "--num-gpus", 2, "--json", *flags.split()).json
    notes = " ".join(plan["notes"])
    assert [words for words in ("Anyone who can reach", "no TLS", "weights are random") if words in notes] == expected
    assert plan["dummy_weights"] == ("dummy" in flags)


def record_as_own(monkeypatch, server, **settings):
    """Makes the server pass for a deployment of this user's."""
    port = int(server.url.rpartition(":")[2])
    LaunchRecord.create(port, drain_timeout=0)
    status = {"url": server.url, "settings": {"host": "127.0.0.1", "ssl_certfile": None} | settings}
    monkeypatch.setattr(endpoint, "call_launcher", lambda *_: status)
    return port


def test_a_key_goes_to_another_server_only_if_it_is_given_for_it(disagg, monkeypatch):
    monkeypatch.setenv("DISAGG_API_KEY", "mine")
    monkeypatch.setenv("THEIRS", "theirs\nsecond")
    Path("serve.yaml").write_text("api_key: in-file")
    with fake_server(stream) as server:
        for command in (BENCH, ("accuracy", "--parity", "--url")):
            for flags, sent in (([], None), (["serve.yaml"], None), (["--api-key-env", "THEIRS"], "Bearer theirs")):
                server.authorizations.clear()
                disagg(*command, server.url, *flags)
                assert set(server.authorizations) == {sent}
    with fake_server(pages={"/v1/models": lambda: (401, {})}) as server:
        assert "--api-key-env" in disagg(*BENCH, server.url).err


def test_the_users_own_deployment_gets_the_first_key_and_no_proxy_does(disagg, monkeypatch):
    monkeypatch.setenv("DISAGG_API_KEY", "operator\ntenant")
    with fake_server(stream) as server, fake_server() as proxy:
        port = record_as_own(monkeypatch, server)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", proxy.url)
        assert disagg(*BENCH, f"localhost:{port}").status == 0
    assert set(server.authorizations) == {"Bearer operator"} and not proxy.authorizations
    assert endpoint.find_own_deployment(f"http://localhost:{port}").url == server.url
    for other in (f"http://127.0.0.2:{port}", f"http://[::1]:{port}", f"https://127.0.0.1:{port}", server.url + "/x"):
        assert endpoint.find_own_deployment(other) is None


def test_a_redirect_is_not_followed(disagg):
    with fake_server(stream) as elsewhere, fake_server(redirect=f"{elsewhere.url}/v1/models") as server:
        assert disagg(*BENCH, server.url, "--api-key", "k").status == 2
    assert server.authorizations == ["Bearer k"] and not elsewhere.authorizations


def test_only_the_deployments_own_certificate_is_accepted_unverified(disagg, monkeypatch, tmp_path):
    certfile, keyfile = self_signed(tmp_path)
    with fake_server(stream, tls=(certfile, keyfile)) as server:
        assert "SSL_CERT_FILE" in disagg(*BENCH, server.url).err
        record_as_own(monkeypatch, server, ssl_certfile=str(self_signed(tmp_path, "other")[0]))
        assert "not the one in its --ssl-certfile" in disagg(*BENCH, server.url).err
        assert not server.authorizations
        record_as_own(monkeypatch, server, ssl_certfile=str(certfile))
        assert disagg(*BENCH, server.url).status == 0


def test_a_file_brings_its_keys_only_once_they_are_edited(monkeypatch):
    record = LaunchRecord.create(1, drain_timeout=0)
    record.remember_keys("in-file", ["leaked"])
    record.remember_keys("in-force", ["rotated"])
    assert keys_to_apply(record, DeploymentConfig(api_key="leaked"), unsets_keys=False) == []
    assert keys_to_apply(record, DeploymentConfig(api_key="leaked"), unsets_keys=True) == ["leaked"]
    monkeypatch.setenv("DISAGG_API_KEY", "stale")
    assert keys_to_apply(record, DeploymentConfig(), unsets_keys=False) == []
    assert keys_to_apply(record, DeploymentConfig(api_key="edited"), unsets_keys=False) == ["edited"]
    assert "--api-key-env" in unapplied_variable_note(record)


def test_a_file_does_not_bring_back_a_replaced_admin_key(disagg, monkeypatch):
    sent = []

    def call_launcher(port, path, body=None):
        if path == "/status":
            return {"settings": flat_settings(DeploymentConfig())}
        sent.append(body["options"].get("admin_key"))
        return Change(1, "apply", state="planned" if body["dry_run"] else "done").to_json()

    monkeypatch.setattr(changes, "call_launcher", call_launcher)
    monkeypatch.setattr(changes, "_follow", lambda port, change, as_json: change)
    LaunchRecord.create(1, drain_timeout=0).remember_keys("admin-in-file", ["leaked"])
    for in_file, flags in [
        ("leaked", ["--admin-key", "rotated"]),
        ("leaked", []),
        ("leaked", ["--unset", "admin_key"]),
        ("edited", ["--dry-run"]),
        ("edited", []),
        ("edited", []),
    ]:
        Path("serve.yaml").write_text(f"{{port: 1, admin_key: {in_file}}}")
        assert disagg("apply", "serve.yaml", *flags).status == 0
    assert sent == ["rotated", None, "leaked", "edited", "edited", None]


def test_a_short_drain_does_not_cut_off_an_old_versions_requests():
    assert [DeploymentConfig(drain_timeout=each).version_seconds for each in (0, 30, 600)] == [300, 300, 6000]


def test_a_failed_write_does_not_make_the_revoked_keys_in_a_file_look_edited():
    record = LaunchRecord.create(1, drain_timeout=0)
    record.remember_keys("in-file", ["leaked"])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))  # as on a full disk, truncating works and writing fails
    try:
        with suppress(Refused):
            record.remember_keys("in-file", ["leaked"])  # every `apply FILE` does this
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert keys_to_apply(record, DeploymentConfig(api_key=["leaked"]), unsets_keys=False) == []


def test_settings_and_their_differences_from_a_file_hold_no_secret():
    secrets = {"api_key": "hunter2", "env": {"T": "hunter2"}, "vllm_args": "--hf-token hunter2"}
    running = load_config(None, secrets | {"vllm_command": "env T=hunter2 vllm", "block_size": 32})
    in_force = {name: public_value(name, value) for name, value in flat_settings(running).items()}
    record = LaunchRecord.create(1, drain_timeout=0)
    record.remember_keys("in-force", running.api_key)
    from_file = DeploymentConfig(prefill={"block_size": 32, "env": {"T": "hunter2"}}, vllm_args=running.vllm_args)
    found = differences(record, in_force, from_file, ignored=())
    assert {each.name for each in found} == {"api_key", "vllm_command", "decode.block_size", "decode.env"}
    assert "hunter2" not in json.dumps(in_force) + "".join(map(str, found))


def test_the_state_folders_are_private_and_another_users_record_is_ignored(tmp_path, monkeypatch):
    (tmp_path / "state/disagg").mkdir(parents=True)
    (tmp_path / "state/disagg").chmod(0o777)
    folder = Path(LaunchRecord.create(1, drain_timeout=0).folder)
    assert [stat.S_IMODE(each.stat().st_mode) for each in (folder, *folder.parents[:2])] == [0o700] * 3
    assert len(all_records()) == 1
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert not all_records()


def test_the_admin_key_comes_from_a_variable_and_is_never_an_api_key(monkeypatch):
    monkeypatch.setenv("DISAGG_ADMIN_KEY", "hunter2")
    config = load_config(None, {})
    assert config.admin_key == "hunter2" and "hunter2" not in repr(config)
    with pytest.raises(Refused, match="--admin-key is also an API key"):
        load_config(None, {"api_key": ["other", "hunter2"]})
    with pytest.raises(Refused, match="a key is empty"):
        load_config(None, {"admin_key": " "})
