"""The lists that commands print, as tables or as JSON. None has a final newline."""

import json
from collections.abc import Iterable
from typing import TYPE_CHECKING

import attrs

from ...display.facts import describe_state, time_taken
from ...display.text import table, timestamp
from ...protocol.api import SessionInfo
from ...protocol.fleet import RunnerInfo
from ...protocol.plans import PlanInfo, StepInfo
from ...protocol.text import without_credentials

if TYPE_CHECKING:  # The store is slow to import.
    from ...store.tokens import TokenInfo


def as_json(records: Iterable[attrs.AttrsInstance]) -> str:
    return json.dumps([attrs.asdict(each) for each in records])


def sessions(found: Iterable[SessionInfo]) -> str:
    return table(
        ("SESSION", "CONTAINER", "STATE", "RUNNER", "AGENT", "ENTRIES"),
        ((s.session_id, s.container_name, s.state, s.runner_id, s.agent, s.entries) for s in found),
    )


def runners(found: Iterable[RunnerInfo]) -> str:
    return table(
        ("RUNNER", "STATE", "SESSIONS", "AGENTS", "LABELS", "FEATURES"),
        (
            (
                each.runner_id,
                each.state,
                f"{each.sessions}/{each.max_sessions}" if each.max_sessions else each.sessions,
                "any" if each.agents is None else ",".join(each.agents) or "-",
                ",".join(each.labels) or "-",
                ",".join(each.features) or "-",
            )
            for each in found
        ),
    )


def plans(found: Iterable[PlanInfo]) -> str:
    return table(
        ("ID", "NAME", "STATE", "DONE", "OWNER", "REPOSITORY", "BRANCH", "CREATED"),
        (
            (
                each.plan_id,
                each.name,
                each.state,
                f"{each.steps.get('done', 0)}/{sum(each.steps.values())}",
                each.owner or "-",
                without_credentials(each.repository or "-"),
                each.branch or "-",
                timestamp(each.created_at),
            )
            for each in found
        ),
    )


def steps(found: Iterable[StepInfo]) -> str:
    return table(
        ("STEP", "STATE", "ATTEMPTS", "TIME", "SESSION", "TITLE"),
        (
            (s.id, describe_state(s), s.attempts, time_taken(s), s.session_id or "-", s.title)
            for s in found
        ),
    )


def tokens(found: Iterable["TokenInfo"]) -> str:
    return table(
        ("ID", "KIND", "FOR", "TENANT", "CREATED"),
        (
            (
                each.id,
                "runner" if each.runner_id else "client",
                each.runner_id or each.account,
                each.tenant,
                timestamp(each.created_at),
            )
            for each in found
        ),
    )
