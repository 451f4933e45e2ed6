"""NVIDIA's run-time compiler, from its wheel. It needs no GPU."""

import ctypes
import importlib.metadata
import re


def find():
    """The library, or None where no wheel is installed."""
    for package in ("nvidia-cuda-nvrtc-cu12", "nvidia-cuda-nvrtc"):
        try:
            files = importlib.metadata.files(package)
        except importlib.metadata.PackageNotFoundError:
            continue
        # The compiler finds its built-ins by name, so they are loaded first.
        for name in (r"libnvrtc-builtins\.so[.0-9]+", r"libnvrtc\.so[.0-9]+"):
            path = next(file for file in files if re.fullmatch(name, file.name))
            library = ctypes.CDLL(str(path.locate()))
        return library
    return None


def compile_cubin(library, source, options):
    """The machine code, which is empty on failure, and the compiler's log."""
    program = ctypes.c_void_p()
    created = library.nvrtcCreateProgram(
        ctypes.byref(program), source.encode(), b"kernels.cu", 0, None, None
    )
    assert created == 0

    def fetch(what):
        size = ctypes.c_size_t()
        getattr(library, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(library, f"nvrtcGet{what}")(program, buffer)
        return buffer.raw

    array = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
    failed = library.nvrtcCompileProgram(program, len(options), array)
    result = b"" if failed else fetch("CUBIN"), fetch("ProgramLog").rstrip(b"\0").decode()
    library.nvrtcDestroyProgram(ctypes.byref(program))
    return result
