"""Imports, exports and copies of volumes' files, which the worker carries out.

`service` makes a row. `runner` leases it, and hands a `Run` to `importing`, `exporting` or
`copying`. Whatever leaves the platform goes through `connections`.
"""
