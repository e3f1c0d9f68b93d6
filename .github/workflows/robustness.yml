# To use this in your repository, copy it and name your own study and baseline.
name: robustness
on: [push, pull_request]
permissions:
  contents: read
jobs:
  gate:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.14"
          cache: pip
          cache-dependency-path: setup.cfg
      - run: sudo apt-get update && sudo apt-get install --yes libcairo2 libgl1
      # In another repository, install armory-clamp from its git URL instead.
      - run: pip install .
      - run: armory run scenarios/regression.json --output-dir "$RUNNER_TEMP/results"
      - run: >-
          armory-clamp check "$RUNNER_TEMP/results" baselines/regression.json
          --markdown "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: results
          path: ${{ runner.temp }}/results
