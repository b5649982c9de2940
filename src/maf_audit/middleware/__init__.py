"""Turning MAF's callbacks into decisions and records.

`lifecycle` opens a `Run` and puts its `seats` among the other middleware. There the `ledger` notes each call
that the model asks for, and the `gate` judges, releases and records each call that MAF is about to run.
`requests` and `answers` follow an approval from one run to the next.
"""
