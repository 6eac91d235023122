"""Shows that each invariant's test fails without its guard: `python -m tests.mutations [NAME…]`.

Each TOML file here is a group of `[[mutation]]` tables, with the fields of `Mutation`.
"""
