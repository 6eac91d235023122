"""Everything that runs git.

A step gets what the user would get from the same work in a fresh `git worktree`. A real worktree
will not do, since it would let an agent write the user's objects, refs, config and hooks. So:

`repository`, `mirror`, `branches`
    The user's repository is only read, and pushed to. A remote one is read through a local mirror.
`layout`
    The workspace gets a `.git` of its own, which borrows the repository's objects.
`worktree`, `snapshot`, `settings`
    Our git never runs in that `.git`. It runs with the user's config, and with an index and an
    object folder of ours, and takes the workspace only as its work tree.
`untrusted`, `own_git`, `submodules`
    What the step did in its own `.git` is read as data.
`work`, `checks`, `filters`, `secrets`, `notes`
    The work is judged: it is refused, or what it leaves out is named.
`clone`, `history`, `message`
    It is merged, committed and landed.
`reopening`, `conflicts`, `kept`
    Or it is handed back to the step, on top of the branch's tip.
`reviewing`, `diff_pages`
    What has landed, or has been kept, is shown to a person.

A runner calls `workspaces`, and the command line calls `checkout`. All run git through `command`.
"""
