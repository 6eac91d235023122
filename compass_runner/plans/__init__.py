"""Runs plans, from their Markdown to verified work on a branch.

`parser` reads a plan and `api` answers clients. `supervisor` claims ready steps and gives each a
worker, which makes an `attempt` at it. `policy` and `states` make the decisions, and `transactions`
apply them to the store. This file imports none of them, so that the parser can be used without a
database library.
"""
