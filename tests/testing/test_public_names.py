"""A name listed here is a promise. Add or remove one only on purpose."""

import subprocess
import sys
from importlib import import_module

import pytest

from .support import ROOT

PUBLIC = {
    "compass_runner": """Client Entry SessionInfo TurnEnd RunnerInfo open_client
        PlanEvent PlanInfo PlanOptions StepInfo StepResult Workspace Code CompassError
        Continuation Diffstat Landing Requeued
        Engine Container Process Output Paths File ProcessEngine PodmanEngine PodmanOptions
        SharesFolders OpensPorts PeerInfo Question
        open_runner RunnerHandle RunnerStatistics ScriptedAgent ScriptedTurn
        Agent AgentContext Conversation Turn Outcome Recorder TextSink History
        LinkError DialFailed TokenRefused Replaced ConnectionLost PeerSilent SendFailed
        Overloaded""",
    "compass_runner.core": """Dispatcher Connection CauseScope BacklogExceeded Ledger IdReused
        ContainerLocks ProvisionLimit""",
    "compass_runner.testing": """open_rig Rig Reply Gate Event ScriptedTurn run_seeded
        open_stack Stack open_supervisor_rig connect_runner RunnerThread AsyncRunnerThread
        ThreadGate AsyncThreadGate explore replay Scheduler Exploration FailingOrder Stuck
        use_core""",
    "compass_runner.testing.strategies": "commands schedules play Command Schedule Step",
    "compass_runner.testing.contract": "EngineContract",
}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names_are_these(name):
    module = import_module(name)
    assert sorted(module.__all__) == sorted(PUBLIC[name].split())
    assert [each for each in module.__all__ if not hasattr(module, each)] == []


def test_the_kit_imports_without_optional_packages_the_database_or_a_real_engine():
    engines = ["compass_runner.engines.process", "compass_runner.engines.podman"]
    absent = dict.fromkeys(["pytest", "hypothesis", "sqlalchemy", *engines])
    script = f"import sys; sys.modules.update({absent}); import compass_runner.testing"
    assert subprocess.call([sys.executable, "-c", script], cwd=ROOT) == 0
