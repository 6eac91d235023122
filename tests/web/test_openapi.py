"""schemathesis against the OpenAPI document.

It makes up commands and repositories. So the runner's engine only simulates a shell, and the
runner does not offer to use git.
"""

import importlib.util
import json
import sys

import pytest
import trio

from compass_runner import open_client, open_runner
from compass_runner.hosting import ServerOptions, host_server
from compass_runner.link.calls import new_id
from compass_runner.runner import runner
from compass_runner.server import containers, polling
from compass_runner.testing.fake_engine import FakeEngine
from compass_runner.web.api import decoding
from compass_runner.web.api.table import OPERATIONS

from .site import require

# A request may fit the schema and still be refused, as a plan that is not Markdown is.
EXCLUDED = "positive_data_acceptance"


@pytest.mark.slow
@pytest.mark.timeout(300)
async def test_no_request_gets_a_5xx_or_an_answer_that_is_not_described(
    tmp_path, monkeypatch, caplog, nursery
):
    require("schemathesis, of the extra web-test,", importlib.util.find_spec("schemathesis"))
    monkeypatch.setattr(runner, "FEATURES", ("batch", "secrets", "config", "begin", "inputs"))
    monkeypatch.setattr(containers, "_WAIT_FOR_A_RUNNER", 0)
    monkeypatch.setattr(polling, "_LONG_POLL", 0)
    # It sends the same few keys again and again, which would get most requests refused at once.
    monkeypatch.setattr(
        decoding, "request_id", lambda http, key=decoding.request_id: key(http)[:64] + new_id()
    )
    async with (
        host_server(ServerOptions(state_dir=tmp_path)) as hosted,
        open_runner(state_dir=tmp_path, engine=lambda _: FakeEngine(nursery)),
        open_client(state_dir=tmp_path) as client,
    ):
        await client.provision("box")
        session = await client.start("box")
        turn = await client.prompt(session, "echo hello")
        markdown = "- run: true\n  id: a\n- run: true\n  id: b\n  approve: start"
        plan = await client.submit_plan("p", markdown=markdown)
        token = (await trio.Path(tmp_path / "client.token").read_text()).strip()
        known = {"plan_id": plan.plan_id, "step": "a", "session_id": session, "turn_id": turn}
        # With real ids, requests get past the 404. With made-up ones, it is the ids that are tried.
        for ids in (known, {}):
            config = "".join(
                f'"path.{name}" = {json.dumps(value)}\n' for name, value in ids.items()
            )
            await trio.Path(tmp_path / "schemathesis.toml").write_text(f"[parameters]\n{config}")
            ran = await trio.run_process(
                [
                    *(sys.executable, "-m", "schemathesis.cli", "run", "--no-color"),
                    f"{hosted.url.replace('ws:', 'http:')}/v1/openapi.json",
                    *("--header", f"Authorization: Bearer {token}", "--seed", "1"),
                    *("--checks", "all", "--exclude-checks", EXCLUDED, "--max-examples", "15"),
                    *("--phases", "coverage,fuzzing" if ids else "fuzzing"),
                    *(("--exclude-path", "/v1/prune") if ids else ()),  # It would delete them.
                    *("--suppress-health-check", "all", "--generation-database", "none"),
                ],
                cwd=tmp_path,
                capture_stdout=True,
                check=False,
            )
            report = ran.stdout.decode()
            print(report)
            assert ran.returncode == 0
            assert f"Tested: {len(OPERATIONS) - bool(ids)}\n" in report
    assert not [record for record in caplog.records if record.exc_info]
