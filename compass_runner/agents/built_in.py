"""The agents that need no definitions file.

Each has the keys of a table in that file, and may have five more, which are explained at the
fields of `Definition`: `pass_env_if`, `derive_env`, `derive_home`, `providers` and `versions`.
"""

import json
from collections.abc import Mapping
from typing import Any

from . import providers
from .providers import is_on
from .versions import Versions

_AWS = (
    "AWS_ACCESS_KEY_ID",
    "AWS_BEARER_TOKEN_BEDROCK",
    "AWS_CONFIG_FILE",
    "AWS_DEFAULT_REGION",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_BEDROCK_RUNTIME",
    "AWS_PROFILE",
    "AWS_REGION",
    "AWS_ROLE_ARN",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_SHARED_CREDENTIALS_FILE",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
)
_GOOGLE_CLOUD = ("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_CLOUD_LOCATION", "GOOGLE_CLOUD_PROJECT")
# opencode asks about these if a repository's settings say to ask about every tool. Its request then
# has only a title, which does not prove that the call is to the gateway.
_OPENCODE_GATEWAY = {
    "compass_ask_person": "allow",
    "compass_despawn_peer": "allow",
    "compass_list_peers": "allow",
    "compass_message_peer": "allow",
    "compass_spawn_peer": "allow",
    "compass_wait_peer": "allow",
}
_CODEX_CONFIG = (
    'cli_auth_credentials_store = "ephemeral"\n'  # By default it would write the key to a file.
    "check_for_update_on_startup = false\n"
    "analytics.enabled = false\n"
)


def _codex_env(env: Mapping[str, str]) -> dict[str, str]:
    """Codex ignores `OPENAI_BASE_URL`, and would send a gateway's key to OpenAI."""
    if not (url := env.get("OPENAI_BASE_URL")):
        return {}
    try:
        config = {"openai_base_url": url, **json.loads(env.get("CODEX_CONFIG") or "{}")}
    except (ValueError, TypeError):
        return {}  # Codex reports a `CODEX_CONFIG` that is not valid.
    return {"CODEX_CONFIG": json.dumps(config)}


def _codex_home(env: Mapping[str, str]) -> dict[str, str]:
    """Codex asks for the key's models and for a session's title without `CODEX_CONFIG`."""
    if not (url := env.get("OPENAI_BASE_URL")):
        return {}
    return {".codex/config.toml": f"{_CODEX_CONFIG}openai_base_url = {json.dumps(url)}\n"}


def _gemini_env(env: Mapping[str, str]) -> dict[str, str]:
    """Gemini takes its provider only from its settings, and `GOOGLE_API_KEY` only for Vertex."""
    if is_on(env.get("GOOGLE_GENAI_USE_VERTEXAI")):
        return {"GEMINI_DEFAULT_AUTH_TYPE": "vertex-ai"}
    key = env.get("GEMINI_API_KEY") or env.get("GOOGLE_API_KEY")
    return {"GEMINI_API_KEY": key} if key else {}


BUILT_IN: dict[str, dict[str, Any]] = {
    "claude": {
        "acp": ["claude-agent-acp"],
        "providers": providers.claude,
        "pass_env": [
            "ANTHROPIC_API_KEY",
            "ANTHROPIC_AUTH_TOKEN",
            "ANTHROPIC_BASE_URL",
            "ANTHROPIC_DEFAULT_HAIKU_MODEL",
            "ANTHROPIC_DEFAULT_OPUS_MODEL",
            "ANTHROPIC_DEFAULT_SONNET_MODEL",
            "ANTHROPIC_MODEL",
            "CLAUDE_CODE_OAUTH_TOKEN",
            "CLAUDE_CODE_USE_BEDROCK",
            "CLAUDE_CODE_USE_VERTEX",
        ],
        "pass_env_if": {
            "CLAUDE_CODE_USE_BEDROCK": (
                *_AWS,
                "ANTHROPIC_BEDROCK_BASE_URL",
                "CLAUDE_CODE_SKIP_BEDROCK_AUTH",
            ),
            "CLAUDE_CODE_USE_VERTEX": (
                *_GOOGLE_CLOUD,
                "ANTHROPIC_VERTEX_BASE_URL",
                "ANTHROPIC_VERTEX_PROJECT_ID",
                "CLAUDE_CODE_SKIP_VERTEX_AUTH",
                "CLOUD_ML_REGION",
            ),
        },
        "env": {
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            # Otherwise it pays for a request after each turn, to guess the next prompt.
            "CLAUDE_CODE_ENABLE_PROMPT_SUGGESTION": "false",
            # It retries even a rejected key, silently, and by default for minutes.
            "CLAUDE_CODE_MAX_RETRIES": "2",
        },
        "home": {
            ".claude/settings.json": json.dumps(
                {
                    # In any other mode it does not ask, so nothing could be denied. It could enter
                    # plan mode by itself, where its own classifier allows commands.
                    "permissions": {"defaultMode": "default", "deny": ["EnterPlanMode"]},
                    "useAutoModeDuringPlan": False,
                }
            )
        },
        "versions": Versions(tested="0.101.0", node=22),
        # On an older Node, npm silently picks a very old release unless it is given a tag.
        "install_hint": "with Node 22 or later, run"
        " `npm install -g @agentclientprotocol/claude-agent-acp@latest`",
        "login_hint": "export ANTHROPIC_API_KEY, or CLAUDE_CODE_OAUTH_TOKEN from"
        " `claude setup-token`; a login in your own HOME is not seen",
    },
    "codex": {
        "acp": ["codex-acp"],
        "providers": providers.codex,
        "auth_method": "api-key",
        "pass_env": ["CODEX_API_KEY", "CODEX_CONFIG", "OPENAI_API_KEY", "OPENAI_BASE_URL"],
        "derive_env": _codex_env,
        # In any other mode, commands change files without asking.
        "env": {"INITIAL_AGENT_MODE": "read-only"},
        "home": {".codex/config.toml": _CODEX_CONFIG},
        "derive_home": _codex_home,
        "versions": Versions(tested="2.13.0", node=20),
        "install_hint": "with Node 20 or later, run"
        " `npm install -g @agentclientprotocol/codex-acp@latest`",
        "login_hint": "export OPENAI_API_KEY or CODEX_API_KEY;"
        " a login in your own HOME is not seen",
    },
    "gemini": {
        "acp": ["gemini", "--acp"],
        "providers": providers.gemini,
        "pass_env": [
            "GEMINI_API_KEY",
            "GEMINI_MODEL",
            "GOOGLE_API_KEY",
            "GOOGLE_GEMINI_BASE_URL",
            "GOOGLE_GENAI_USE_VERTEXAI",
        ],
        "pass_env_if": {"GOOGLE_GENAI_USE_VERTEXAI": (*_GOOGLE_CLOUD, "GOOGLE_VERTEX_BASE_URL")},
        "derive_env": _gemini_env,
        "env": {"GEMINI_CLI_TRUST_WORKSPACE": "true"},
        "home": {
            ".gemini/settings.json": json.dumps(
                {
                    "security": {
                        "auth": {"selectedType": "${GEMINI_DEFAULT_AUTH_TYPE:-gemini-api-key}"}
                    },
                    # This wins over what a repository's own settings allow.
                    "tools": {"confirmationRequired": ["run_shell_command"]},
                    # By default it retries for minutes.
                    "general": {"enableAutoUpdate": False, "maxAttempts": 2},
                    "privacy": {"usageStatisticsEnabled": False},
                }
            )
        },
        "versions": Versions(tested="0.72.0", node=20),
        "install_hint": "with Node 20 or later, run `npm install -g @google/gemini-cli@latest`",
        "login_hint": "export GEMINI_API_KEY or GOOGLE_API_KEY;"
        " a login in your own HOME is not seen",
    },
    "opencode": {
        "acp": ["opencode", "acp"],
        "providers": providers.opencode,
        "pass_env": [
            "OPENCODE_API_KEY",
            "OPENCODE_CONFIG_CONTENT",
            "ANTHROPIC_API_KEY",
            "ANTHROPIC_BASE_URL",
            "OPENAI_API_KEY",
            "OPENAI_BASE_URL",
            "OPENROUTER_API_KEY",
            "GOOGLE_GENERATIVE_AI_API_KEY",
            "AWS_BEARER_TOKEN_BEDROCK",
            "GOOGLE_VERTEX_PROJECT",
        ],
        "pass_env_if": {
            "AWS_BEARER_TOKEN_BEDROCK": ("AWS_REGION",),
            "GOOGLE_VERTEX_PROJECT": (*_GOOGLE_CLOUD, "GOOGLE_VERTEX_LOCATION"),
        },
        "env": {
            "OPENCODE_DISABLE_AUTOUPDATE": "1",
            # Only its log shows that it is retrying a request.
            "OPENCODE_PRINT_LOGS": "1",
            "OPENCODE_LOG_LEVEL": "ERROR",
            # By default it does not ask, so nothing could be denied.
            "OPENCODE_PERMISSION": json.dumps({"edit": "ask", "bash": "ask", **_OPENCODE_GATEWAY}),
        },
        # An agent's own permissions win over those, and this folder wins over a repository's.
        "home": {
            ".opencode/opencode.json": json.dumps(
                {
                    "agent": {"build": {"permission": {"edit": "ask", "bash": "ask"}}},
                    # By default one denial ends its turn.
                    "experimental": {"continue_loop_on_deny": True},
                }
            )
        },
        "versions": Versions(tested="1.19.6"),
        # Its install script puts the program in place, and npm 12 runs none unless told to.
        "install_hint": "run `npm install -g --allow-scripts=opencode-ai opencode-ai@latest`",
        "login_hint": "export your provider's key, such as ANTHROPIC_API_KEY or OPENAI_API_KEY;"
        " a login in your own HOME is not seen",
    },
}
