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
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install the emulator for the NEON kernels
        run: sudo apt-get update && sudo apt-get install -y gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user docker-registry skopeo umoci
      - run: .ci/run

  tensorrt-llm:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          path: weightcast
      - uses: actions/checkout@v4
        with:
          repository: NVIDIA/TensorRT-LLM
          ref: v1.3.0rc3
          path: TensorRT-LLM
          sparse-checkout: |
            docs/source/models
            tensorrt_llm
            triton_kernels
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Run TensorRT-LLM's own Python on the exports
        run: weightcast/scripts/test -q -m trtllm_source
        env:
          TENSORRT_LLM_SOURCE: ${{ github.workspace }}/TensorRT-LLM

  wheels:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - name: Build each wheel, and run the tests that need no oracle against it
        run: pipx run "cibuildwheel>=3,<4" --output-dir dist
        env:
          CIBW_BUILD: cp310-* cp311-* cp312-* cp313-*
          CIBW_SKIP: "*-musllinux_* *-win32"
          CIBW_TEST_REQUIRES: pytest hypothesis safetensors
          CIBW_TEST_COMMAND: >-
            python -c "import weightcast.tensors._kernels, weightcast.engines._engine"
            && python -m pytest {project}/tests/tensors/test_tensor.py
            {project}/tests/jobs/test_writer.py {project}/tests/app/test_recipes.py
          # The C++ engine needs POSIX, so a Windows wheel has only the kernels.
          CIBW_TEST_COMMAND_WINDOWS: >-
            python -c "import weightcast.tensors._kernels"
            && python -m pytest {project}/tests/tensors/test_tensor.py
            {project}/tests/jobs/test_writer.py {project}/tests/app/test_recipes.py
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}
          path: dist/*.whl

  image:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - name: Build the exporter, export into an object store, and verify
        run: docker compose --file docker/compose.yaml run --rm verify
