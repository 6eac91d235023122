"""`peers-are-children`: the server's side of agents that spawn agents.

A peer is a session in a container of its own, on any runner. It belongs to one lifetime of the
session that spawned it, as a task belongs to a nursery. No nursery spans two machines or survives
a crash, so the tree is kept in the store, and each server turns it back into tasks:

- `calls` answers a gateway. To spawn a peer is only to add its row, and to despawn one is only to
  mark that row. So a call that is cut short leaves nothing half done.
- `keeper` runs one task for each row. That task starts the peer, watches until it must end, and
  then removes it. Whatever ends a parent also ends its lifetime in the store, so the task needs no
  message from the parent. After a crash, another task goes on from the row.

`parents` decides who may touch whom, and `transactions` holds the writes. The end of a step, a
`stop` and a `remove` wait for the peers, in `server.joining`.
"""
