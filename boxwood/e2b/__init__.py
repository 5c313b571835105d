"""`boxwood serve`: E2B's protocol, on Boxwood's public API. docs/e2b.md says what is served.

`sandboxes/` keeps the sandboxes, `http/` carries requests and replies, and `routes/` joins the two.
"""
