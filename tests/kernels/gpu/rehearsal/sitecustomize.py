"""With this folder on PYTHONPATH, every Python process that imports CuPy finds a simulated GPU."""

import sys


class BeforeCuPy:
    """An import hook that finds nothing, but installs the simulator just before CuPy loads."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        if name == "cupy":
            from tests.kernels.gpu import simulator

            if simulator.installed is None:
                simulator.install()


sys.meta_path.insert(0, BeforeCuPy)
