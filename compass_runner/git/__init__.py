"""Everything that runs git.

A runner calls `workspaces`. It keeps a private `mirror` of each repository, fills a container's
workspace from it through a `worktree`, and takes the work in that `clone` to the branch. The
command line calls `checkout` to read the user's own repository. All of them run git through
`command`.
"""
