name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # PyPI's torch comes with several GB of CUDA libraries, so the runner needs more disk.
      - name: Free some disk space
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Run the linters, build the manual, and run the quick and the slow tests
        run: bash .ci/run
      - name: Keep the manual
        uses: actions/upload-artifact@v4
        with:
          name: manual
          path: build/docs
