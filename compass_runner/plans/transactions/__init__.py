"""The writes that change a plan. Each reads rows, asks `policy` or `states`, and writes the answer.

They are blocking functions that take a connection, and `Store.write` runs each as one transaction.
Each takes the plans' lock first. They hold no SQL: that is in `store`.
"""
