"""One file for each kind of artifact: its recipe, and the function that makes its handle.

Coordinators import these files, so the libraries that do the work are imported inside `build`.
"""
