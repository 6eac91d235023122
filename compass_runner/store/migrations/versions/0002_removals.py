"""The removals that are still owed, each claim's runner, and the size of each transcript."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column(
        "sessions", sa.Column("size", sa.BigInteger(), nullable=False, server_default="0")
    )
    op.add_column("claims", sa.Column("runner_id", sa.Text()))
    op.create_table(
        "removals",
        sa.Column("tenant", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("container", sa.Text(), autoincrement=False, nullable=False),
        sa.Column("runner_id", sa.Text(), nullable=False),
        sa.Column("plan_id", sa.Text(), nullable=False),
        sa.Column("step_id", sa.Text(), nullable=False),
        sa.Column("scope", sa.Text(), nullable=False),
        sa.Column("keep", sa.Text()),
        sa.Column("awaited", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("tenant", "container"),
        sqlite_with_rowid=False,
    )
