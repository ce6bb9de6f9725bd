#!/bin/sh
# Prints the Pythons that marin-assets can run on, one a line, with the best first. The Makefile takes it from there.
#
# The best is the newest of the versions that we support, because a newer Python gets a newer JAX. A version
# after those comes last: the pinned dependencies may have no wheels for it.

# Each candidate has to run this. That drops a pyenv shim whose version is not selected, a build that lacks a part of
# the standard library, and the kinds that have no wheels: PyPy, free-threaded builds and previews.
probe='
import bz2, ctypes, lzma, sqlite3, ssl, sys, sysconfig, zlib
major, minor, micro, level, _ = sys.version_info
usual = sys.implementation.name == "cpython" and level == "final" and not sysconfig.get_config_var("Py_GIL_DISABLED")
if usual and major == 3 and minor >= 11:
    print(minor if minor <= 13 else -minor, micro, sys.executable)
'

candidates() {
  printf '%s\n' "$PATH" | tr : '\n' | while read -r folder; do
    printf '%s\n' "$folder/python3" "$folder"/python3.[1-9][0-9]
  done
  # pyenv and uv keep versions that are not on the PATH.
  printf '%s\n' "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.*/bin/python3 \
    "${UV_PYTHON_INSTALL_DIR:-${XDG_DATA_HOME:-$HOME/.local/share}/uv/python}"/cpython-3.*/bin/python3
}

found=$(candidates | while read -r python; do "$python" -I -c "$probe" </dev/null 2>/dev/null; done | grep -E '^-?[0-9]+ [0-9]+ ')
if [ -z "$found" ]; then
  echo "Found no Python 3.11 or later with a whole standard library. Install one, or name it: make PYTHON=/path/to/python" >&2
  exit 1
fi
printf '%s\n' "$found" | sort -s -k1,1nr -k2,2nr | cut -d ' ' -f 3-
