# Builds the sdist and a wheel for each Python, checks them, and attaches them to a draft release.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    container: quay.io/pypa/manylinux_2_28_x86_64
    steps:
      - uses: actions/checkout@v4
      # The oldest nvcc that knows sm_120. Its runtime works with drivers of CUDA 12 and 13.
      - name: Install nvcc
        run: |
          dnf config-manager --add-repo https://developer.download.nvidia.com/compute/cuda/repos/rhel8/x86_64/cuda-rhel8.repo
          dnf install -y cuda-nvcc-12-8 cuda-cudart-devel-12-8
      # Only its headers are used. The library runs with any release from 1.20 on.
      - name: Unpack ONNX Runtime
        run: |
          mkdir /opt/onnxruntime
          curl -fsSL https://github.com/microsoft/onnxruntime/releases/download/v1.22.0/onnxruntime-linux-x64-1.22.0.tgz \
            | tar -xz --strip-components=1 -C /opt/onnxruntime
      - name: Build
        env:
          ONNXRUNTIME_ROOT: /opt/onnxruntime
          CUDA_HOME: /usr/local/cuda-12.8
        run: |
          pipx run build --sdist
          bash tools/build_wheel.sh /opt/python/cp3{10,11,12,13,14}-cp31?/bin/python
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  check:
    needs: build
    runs-on: ubuntu-latest
    strategy:
      matrix:
        include:
          - { python: "3.10", torch: "2.13.0" }
          - { python: "3.11", torch: "2.4.0" }
          - { python: "3.11", torch: "2.13.0" }
          - { python: "3.11", torch: "2.14.1" }
          - { python: "3.12", torch: "2.14.1" }
          - { python: "3.13", torch: "2.14.1" }
          - { python: "3.14", torch: "2.14.1" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - env:
          VERSION: ${{ matrix.python }}
          TORCH: ${{ matrix.torch }}
        run: bash tools/check_wheel.sh dist/*-cp"${VERSION/./}"-*.whl "$TORCH"

  draft:
    needs: check
    if: github.ref_type == 'tag'
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" dist/* --draft --repo "$GITHUB_REPOSITORY"
