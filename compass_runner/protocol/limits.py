"""Sizes, in UTF-8 bytes, and counts that both ends rely on."""

KiB = 1024
MiB = 1024 * KiB

MAX_MESSAGE_BYTES = 16 * MiB
MAX_PROMPT_BYTES = 2 * MiB
MAX_ID_LENGTH = 128
# This counts the arrays and objects of one JSON text. Many more would take seconds to parse.
MAX_JSON_COLLECTIONS = 2**19

MAX_WAITING_PROVISIONS = 4096
MAX_QUEUED_TURNS = 1024
# One end may have this many requests unanswered. A peer that has twice as many loses its link.
MAX_UNANSWERED = 16384

MAX_SECRET_BYTES = 64 * KiB
MAX_SECRETS = 200
MAX_CONFIG_ARCHIVE_BYTES = 8 * MiB
MAX_CONFIG_BYTES = 32 * MiB
MAX_CONFIG_FILES = 2000
MAX_STEP_OUTPUT = 256 * MiB
MAX_RETRIES = 100

# These are for one step. The size is before compression, and includes the files' names.
MAX_ARTIFACT_BYTES = 1024 * MiB
MAX_ARTIFACT_FILES = 100_000
ARTIFACT_CHUNK_BYTES = 256 * KiB
MAX_INPUTS = 1000
MAX_INPUT_BYTES = 1 * MiB
MAX_PATCH_BYTES = 32 * MiB
