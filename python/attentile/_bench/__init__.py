"""The benchmark. Each operation brings its own kind of Case, and suites.py lists the rows."""
