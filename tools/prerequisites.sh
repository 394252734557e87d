#!/bin/sh
# Names each missing prerequisite, with its fix. The argument is the Python to use.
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
