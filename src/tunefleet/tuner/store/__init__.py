"""What a tune keeps on disk: the output folder, its database of trials, and the user's cache.

- `database.py`: `Store`, through which a tune reads and writes `tuning.db`. Read this first.
- `schema.py`: that database's tables and migrations.
- `snapshots.py`: read-only access to it, for reports.
- `folder.py`: the output folder's files and its lock.
- `winners.py`: the cache of best kernels that a user's tunes share.
- `stock.py`: the names and conventions of TVM's own tuning records.

This package imports nothing else of `tuner`.
"""
