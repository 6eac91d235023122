"""Where each built-in agent finds its models, given its variables. `--allow-host` allows these."""

from collections.abc import Mapping

Env = Mapping[str, str]

_GEMINI = "https://generativelanguage.googleapis.com"


def is_on(value: str | None) -> bool:
    """Return whether a variable that is a switch is set, and not to a word for off."""
    return (value or "").strip().lower() not in ("", "0", "false", "no", "off")


def claude(env: Env) -> list[str]:
    if is_on(env.get("CLAUDE_CODE_USE_BEDROCK")):
        return [env.get("ANTHROPIC_BEDROCK_BASE_URL") or _bedrock(env)]
    if is_on(env.get("CLAUDE_CODE_USE_VERTEX")):
        return _vertex(env.get("ANTHROPIC_VERTEX_BASE_URL"), env.get("CLOUD_ML_REGION"))
    return [_anthropic(env)]


def codex(env: Env) -> list[str]:
    return [_openai(env)]


def gemini(env: Env) -> list[str]:
    if is_on(env.get("GOOGLE_GENAI_USE_VERTEXAI")):
        return _vertex(env.get("GOOGLE_VERTEX_BASE_URL"), env.get("GOOGLE_CLOUD_LOCATION"))
    return [env.get("GOOGLE_GEMINI_BASE_URL") or _GEMINI]


def opencode(env: Env) -> list[str]:
    """It can use many providers, so only those that it has a key for are returned."""
    by_key = {
        "OPENCODE_API_KEY": ["https://opencode.ai"],
        "ANTHROPIC_API_KEY": [_anthropic(env)],
        "OPENAI_API_KEY": [_openai(env)],
        "OPENROUTER_API_KEY": ["https://openrouter.ai"],
        "GOOGLE_GENERATIVE_AI_API_KEY": [_GEMINI],
        "AWS_BEARER_TOKEN_BEDROCK": [_bedrock(env)],
        "GOOGLE_VERTEX_PROJECT": _vertex(None, env.get("GOOGLE_VERTEX_LOCATION")),
    }
    return [url for key, urls in by_key.items() if env.get(key) for url in urls]


def _anthropic(env: Env) -> str:
    return env.get("ANTHROPIC_BASE_URL") or "https://api.anthropic.com"


def _openai(env: Env) -> str:
    return env.get("OPENAI_BASE_URL") or "https://api.openai.com"


def _bedrock(env: Env) -> str:
    region = env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION") or "us-east-1"
    given = env.get("AWS_ENDPOINT_URL_BEDROCK_RUNTIME") or env.get("AWS_ENDPOINT_URL")
    return given or f"https://bedrock-runtime.{region}.amazonaws.com"


def _vertex(url: str | None, region: str | None) -> list[str]:
    prefix = f"{region}-" if region and region != "global" else ""
    return [url or f"https://{prefix}aiplatform.googleapis.com", "https://oauth2.googleapis.com"]
