"""A plan once it has been read: steps, and what each waits for."""

from attrs import Factory, frozen


@frozen(kw_only=True)
class Step:
    id: str
    # One line, for people.
    title: str
    # Its own source text, which is what its agent is asked to do.
    text: str
    line: int = 0
    # Whether the plan gave the id. If not, it was made from the title.
    named: bool = False
    # Ids of steps and of joins.
    after: tuple[str, ...] = ()
    run: str | None = None
    check: str | None = None
    agent: str | None = None
    retries: int = 0
    timeout: float | None = None
    ticked: bool = False


@frozen(kw_only=True)
class Plan:
    steps: tuple[Step, ...]
    # A join stands for all the steps and joins it lists, under an id that no step can have. Without
    # them, two headings of n parallel steps would take n * n edges.
    joins: dict[str, tuple[str, ...]] = Factory(dict)
    # The text outside any step, which every agent gets.
    context: str = ""
