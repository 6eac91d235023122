"""Whose work a server does: the fleet's, one local command's, or nobody's."""

from attrs import frozen


@frozen
class Scope:
    """The runners and plans that a server looks after.

    | scope           | who hosts the server            | runners    | plans            |
    |-----------------|---------------------------------|------------|------------------|
    | `FLEET`         | `serve`                         | any shared | the fleet's      |
    | `Scope.of_run`  | `run`, with a runner of its own | only that  | only that run's  |
    | `NO_WORK`       | a command that needs the store  | none       | none             |

    A local server, which is any but the fleet's, ends with its command. It may share a database
    with a fleet, so it declares no runner lost, and the fleet places no work on its runner. The
    database stores `name` as a plan's `scope`, and `is_local` as a runner's `private`.
    """

    is_local: bool
    # The id of a local server's own runner.
    runner_id: str | None = None

    @classmethod
    def of_run(cls, runner_id: str) -> "Scope":
        """Return the scope of a server that has this runner to itself."""
        return cls(True, runner_id)

    @property
    def name(self) -> str:
        """The name that its plans are stored under, which is empty for the fleet."""
        return self.runner_id or ""


FLEET = Scope(is_local=False)
NO_WORK = Scope(is_local=True)
