"""The examples of docs/gpu.md. They run in this process, which holds the simulator."""

import re
import shlex

import numpy as np
import pytest

from tests.support import ROOT, assert_same, random_array

BLOCKS = re.findall(r"^```(sh|python)\n(.*?)^```", (ROOT / "docs/gpu.md").read_text(), re.M | re.S)


@pytest.mark.parametrize(("language", "code"), BLOCKS, ids=["library", "command"])
def test_an_example_turns_images_to_nhwc(cupy, command, language, code):
    images = random_array((4, 3, 8, 8), "u1")
    np.save("in.npy", images)
    if language == "python":
        names = {}
        exec(code, names)
        results = [names["on_gpu"].get(), names["on_host"]]
    else:
        program, *arguments = shlex.split(code)
        assert program == "tpose"
        command(*arguments)
        results = [np.load("out.npy")]
    for result in results:
        assert_same(result, images.transpose(0, 2, 3, 1))
