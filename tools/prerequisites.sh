#!/bin/sh
# Check that the programs that `make` needs are installed, and say how to install any that are not.
#
# Usage: tools/prerequisites.sh PYTHON
#
# PYTHON is the interpreter that will create the virtual environment. The exit code is 2 if anything
# is missing.
python=$1
status=0

missing() {
  echo "Error: $1" >&2
  status=2
}

for program in g++ perl; do
  command -v "$program" >/dev/null ||
    missing "$program is not on PATH; install it, for example with 'sudo apt install $program'"
done

if ! command -v "$python" >/dev/null; then
  missing "$python is not on PATH; install Python 3.11 or newer, or run 'make PYTHON=/path/to/python'"
elif ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
  missing "$python is older than 3.11; run 'make PYTHON=python3.11', or with any newer one"
elif ! "$python" -c 'import ensurepip, venv' 2>/dev/null; then
  missing "$python cannot make virtual environments; fix it with 'sudo apt install python3-venv'"
fi

exit $status
