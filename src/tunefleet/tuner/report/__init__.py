"""What people see of a tune: its progress, its summary, result.json and the report.

Read result.py first: it defines result.json. progress.py and summary.py are what `tunefleet tune`
prints. For `tunefleet report`, sources.py reads a tune's folder (tunes.py) or another tuner's log
(logs.py), sections.py puts that into words and tables, and text.py and page.py render them.

The package may import `tuner.search`, `tuner.store`, `compiler` and `core`.
"""
