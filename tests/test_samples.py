import os
import subprocess
import sys

import numpy as np
from skimage import io

from tests.support import ROOT, assert_same


def test_the_demo_converts_photographs():
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    environment = {**os.environ, "PATH": path, "COUNT": "8"}
    subprocess.run(["sh", ROOT / "samples/demo.sh"], env=environment, check=True)
    assert_same(np.load("demo/nhwc.npy"), np.load("demo/nchw.npy").transpose(0, 2, 3, 1))
    assert io.imread("demo/first.png").shape == (224, 896, 3)


def test_the_library_example_runs():
    subprocess.run([sys.executable, ROOT / "samples/library.py"], check=True)
    assert np.load("tiles-nhwc.npy").shape == (4, 8, 8, 3)
