collect_ignore = ["make_files.py", "make_pickles.py"]  # Scripts, which run against a release.
