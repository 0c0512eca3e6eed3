"""Tasks: examples and shots, the named tasks, and users' own files. Nothing here needs torch."""
