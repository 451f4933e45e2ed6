#!/bin/sh
# Turns real photographs from NCHW to NHWC in ./demo. COUNT sets how many.
set -eu
samples=$(cd "$(dirname "$0")" && pwd)
mkdir -p demo
cd demo
echo "Preparing the photographs. A clone also compiles its kernel once; a wheel comes with it."
python -c "from tpose.kernels import cpu; cpu.load()" &
trap wait EXIT
python "$samples/photographs.py" nchw.npy "${COUNT:-2000}"
wait
trap - EXIT
rm -f nhwc.npy
set -x
tpose nchw.npy nhwc.npy --axes 0,2,3,1 --dry-run
tpose nchw.npy nhwc.npy --axes 0,2,3,1 --progress
python -c "import numpy; assert (numpy.load('nhwc.npy', 'r') == numpy.load('nchw.npy', 'r').transpose(0, 2, 3, 1)).all()"
python -c "import numpy, skimage.io; skimage.io.imsave('first.png', numpy.hstack(numpy.load('nhwc.npy', 'r')[:4]))"
: "demo/first.png shows the first four results"
