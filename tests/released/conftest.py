collect_ignore = ["make_files.py"]  # A script, which runs against the release.
