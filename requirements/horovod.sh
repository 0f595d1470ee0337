#!/usr/bin/env bash
# Horovod compiles against the installed TensorFlow, for some minutes.
set -euo pipefail
export HOROVOD_WITH_TENSORFLOW=1 HOROVOD_WITH_GLOO=1 HOROVOD_WITHOUT_MPI=1
export HOROVOD_WITHOUT_PYTORCH=1 HOROVOD_WITHOUT_MXNET=1
# Its own default is eight jobs, each with TensorFlow's headers in memory.
export MAKEFLAGS=-j${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
python -m pip install --no-deps --no-build-isolation horovod==0.28.1
