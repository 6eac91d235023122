"""What agents that spawn peers need."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.add_column("sessions", sa.Column("max_peers", sa.BigInteger()))
    op.add_column("sessions", sa.Column("peer_depth", sa.BigInteger()))
    op.add_column("claims", sa.Column("capped", sa.Boolean()))
    op.create_table(
        "peers",
        sa.Column("id", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("account", sa.Text(), nullable=False),
        sa.Column("scope", sa.Text(), nullable=False),
        sa.Column("root_id", sa.Text(), nullable=False),
        sa.Column("root_base", sa.BigInteger(), nullable=False),
        sa.Column("parent_id", sa.Text(), nullable=False),
        sa.Column("parent_base", sa.BigInteger(), nullable=False),
        sa.Column("path", sa.Text(), nullable=False),
        sa.Column("plan_id", sa.Text()),
        sa.Column("step_id", sa.Text()),
        sa.Column("runner_id", sa.Text(), nullable=False),
        sa.Column("container", sa.Text(), nullable=False),
        sa.Column("agent", sa.Text(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("command", sa.Text()),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("reason", sa.Text()),
        sa.Column("cost", sa.Double()),
        sa.Column("currency", sa.Text()),
        sa.Column("denied", sa.Text()),
        sa.Column("unread", sa.Boolean()),
        sa.Column("number", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("peers_by_state", "peers", ["state"])
    op.create_index("peers_by_root", "peers", ["root_id", "path"])
    op.create_index("peers_by_step", "peers", ["plan_id", "step_id"])
    op.create_index("peers_by_number", "peers", ["number"])
