name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
  schedule:
    - cron: "17 5 * * 1" # weekly, to meet new releases before learners do

permissions:
  contents: read

jobs:
  pinned:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", targets: lint test }
          - { python: "3.13", targets: test }
          - { python: "3.13", targets: test-bfloat16 }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Keep lesson 8's processes on loopback
        run: |
          sudo sed -i "/$(hostname)/d" /etc/hosts
          echo "127.0.0.1 $(hostname)" | sudo tee -a /etc/hosts
      - run: make ${{ matrix.targets }}
        env:
          COURSE_NO_SKIP: "1"

  elsewhere:
    if: github.event_name != 'schedule'
    runs-on: ubuntu-latest
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        target: [test-colab, test-install, test-conda]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: make ${{ matrix.target }} CONDA=conda

  latest:
    runs-on: ubuntu-latest
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: make test-latest
