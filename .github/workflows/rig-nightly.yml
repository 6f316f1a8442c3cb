# Builds a baseline and a candidate of llama.cpp every night, and runs the gates on each rig's own runner.
#
# Repository variables:
#   PYTEST_RIG_SOURCE   where pip finds pytest-rig: git+URL@REF, or a folder on the runner (required)
#   RIGS                the rigs of the nightly run, as JSON: ["2xrtx", "sparks"]. Without it, nothing is scheduled
#   RIG_GATES           default: gate_release. A gate brings in those that it needs
#   RIG_BASELINE_REF    default: master. The job fails at once if this is the candidate's own commit
#   RIG_CANDIDATE_REF   default: the commit that this workflow runs from
#   RIG_BASELINE_GIT, RIG_CANDIDATE_GIT   default: this repository
#
# A rig's runner has the label rig-NAME and no other: register it with `--no-default-labels --labels rig-NAME`.
# With the default labels it would also take the self-hosted jobs that a fork inherits from llama.cpp.
# Its own .env file may set:
#   RIG_BUILD           options for `pytest-rig setup`; default: --cmake=-DGGML_CUDA=ON
#   RIG_HOME            for runs, binaries and history; default: ~/.local/state/pytest-rig
#   RIG_PYTHON          3.11 or newer; default: python3
name: Rig nightly

# Never add pull_request or pull_request_target: they would run a stranger's code on your machines.
on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      rig:
        description: One rig (empty for all in RIGS)
        type: string
      gates:
        description: Gates, separated by commas
        type: string
      baseline:
        description: The baseline's branch, tag or commit
        type: string
      candidate:
        description: The candidate's branch, tag or commit
        type: string

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  rig:
    if: inputs.rig || vars.RIGS || github.event_name == 'workflow_dispatch'
    strategy:
      fail-fast: false
      matrix:
        rig: ${{ fromJSON(inputs.rig && format('[{0}]', toJSON(inputs.rig)) || vars.RIGS) }}
    runs-on: rig-${{ matrix.rig }}
    concurrency:
      group: rig-${{ matrix.rig }}
      cancel-in-progress: false
    # More than all the steps' limits together, so that the last steps always get their turn.
    timeout-minutes: 420
    # Inputs reach the scripts through these, and so stay text.
    env:
      RIG: ${{ matrix.rig }}
      GATES: ${{ inputs.gates || vars.RIG_GATES || 'gate_release' }}
      BASELINE_REF: ${{ inputs.baseline || vars.RIG_BASELINE_REF || 'master' }}
      CANDIDATE_REF: ${{ inputs.candidate || vars.RIG_CANDIDATE_REF || github.sha }}
      BASELINE_GIT: ${{ vars.RIG_BASELINE_GIT || format('{0}/{1}', github.server_url, github.repository) }}
      CANDIDATE_GIT: ${{ vars.RIG_CANDIDATE_GIT || format('{0}/{1}', github.server_url, github.repository) }}
      PYTEST_RIG_SOURCE: ${{ vars.PYTEST_RIG_SOURCE }}

    steps:
      - name: Choose folders outside the checkout
        id: folders
        timeout-minutes: 1
        run: |
          store="${RIG_HOME:-$HOME/.local/state/pytest-rig}/$GITHUB_REPOSITORY/$RIG"
          mkdir -p "$store/runs"
          printf '%s\n' "STORE=$store" "RUN=$store/runs/$GITHUB_RUN_ID-$GITHUB_RUN_ATTEMPT" >> "$GITHUB_ENV"
          printf '%s\n' "$store/node_modules/.bin" "$store/venv/bin" >> "$GITHUB_PATH"

      - uses: actions/checkout@v5
        timeout-minutes: 10
        with:
          persist-credentials: false

      - uses: actions/setup-node@v5
        timeout-minutes: 5
        with:
          node-version: 22
          package-manager-cache: false

      - name: Install pytest-rig and Allure
        id: install
        timeout-minutes: 15
        run: |
          : "${PYTEST_RIG_SOURCE:?set this repository variable to git+URL@REF, or to a folder on the runner}"
          "${RIG_PYTHON:-python3}" -m venv "$STORE/venv"
          "$STORE/venv/bin/pip" wheel --quiet --no-deps --wheel-dir "$RUNNER_TEMP/wheel" "$PYTEST_RIG_SOURCE"
          wheel=("$RUNNER_TEMP"/wheel/*.whl)
          "$STORE/venv/bin/pip" install --quiet --force-reinstall --no-deps "${wheel[0]}"
          "$STORE/venv/bin/pip" install --quiet "${wheel[0]}[local]"
          npm install --prefix "$STORE" --no-audit --no-fund allure@3

      - name: Make sure that the two sides differ
        id: sides
        timeout-minutes: 5
        run: |
          sides=$(mktemp --directory)
          trap 'rm -rf "$sides"' EXIT
          git init --quiet --bare "$sides"
          commit_of() {
            if git -C "$sides" fetch --quiet --depth=1 --no-tags -- "$1" "$2" 2> /dev/null; then
              git -C "$sides" rev-parse 'FETCH_HEAD^{commit}'
            else
              printf '%s' "$2"  # a short hash, which cannot be fetched; or a wrong ref, which the build reports
            fi
          }
          baseline=$(commit_of "$BASELINE_GIT" "$BASELINE_REF")
          candidate=$(commit_of "$CANDIDATE_GIT" "$CANDIDATE_REF")
          if [[ $baseline == "$candidate"* || $candidate == "$baseline"* ]]; then
            echo "The baseline and the candidate are the same commit, so comparing them would show nothing." \
              "Set RIG_BASELINE_REF to what production runs, or RIG_CANDIDATE_REF to your branch." \
              | tee --append "$GITHUB_STEP_SUMMARY" >&2
            exit 1
          fi

      - name: Build the baseline and the candidate
        id: build
        timeout-minutes: 90
        # Production is up, so the compilers run under the rig's floor, and yield the CPU to it.
        run: |
          read -ra options <<< "${RIG_BUILD:---cmake=-DGGML_CUDA=ON}"
          build() { nice pytest-rig guard --rig="$RIG" -- pytest-rig setup --no-models "${options[@]}" "$@"; }
          build --git="$BASELINE_GIT" --ref="$BASELINE_REF" --out="$STORE/baseline"
          build --git="$CANDIDATE_GIT" --ref="$CANDIDATE_REF" --out="$STORE/candidate"

      - name: Run the gates
        id: gates
        timeout-minutes: 250
        # With exec, the signal that cancels a job reaches pytest.
        run: |
          exec pytest rigtests --rig="$RIG" --rig-gate="$GATES" --rig-strict --rig-out="$RUN" \
            --rig-baseline="$STORE/baseline" --rig-candidate="$STORE/candidate" \
            --rig-wait=30min --rig-deadline=240min

      - name: Give the rig back
        id: recover
        if: always()
        # GitHub gives a cancelled job five minutes. A restore that takes longer goes on without the job.
        timeout-minutes: 4
        run: pytest-rig recover --rig="$RIG" --wait=3min

      - name: Build the Allure report
        id: report
        if: always() && steps.gates.outcome != 'skipped'
        timeout-minutes: 5
        run: pytest-rig report "$RUN" --history="$STORE/allure-history.jsonl"

      - name: Write the job summary
        id: summary
        if: always()
        timeout-minutes: 1
        run: |
          if [ -f "$RUN/summary.md" ]; then
            head --bytes=1000000 "$RUN/summary.md"
          else
            echo "No gate ran. The log of the step that failed says why."
          fi >> "$GITHUB_STEP_SUMMARY"

      - name: Upload the run folder
        if: always() && steps.gates.outcome != 'skipped'
        timeout-minutes: 10
        uses: actions/upload-artifact@v4
        with:
          name: rig-${{ matrix.rig }}-${{ github.run_attempt }}
          path: ${{ env.RUN }}
          # The default folder lies below ~/.local.
          include-hidden-files: true

      - name: Prune old runs
        id: prune
        if: always() && steps.install.outcome == 'success'
        timeout-minutes: 5
        run: pytest-rig prune "$STORE/runs" --keep=14 --keep-records
