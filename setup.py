"""Builds NCCL's tuner plugin. Everything else is declared in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCE = Path("integrations/nccl")


class BuildPlugin(build_ext):
    """NCCL loads the plugin, not Python, so its name has no interpreter tag and it has no module entry."""

    def get_ext_filename(self, fullname):
        return str(Path(*fullname.split("."))) + ".so"

    def build_extension(self, ext):
        try:
            super().build_extension(ext)
        except Exception:
            self.warn("dynamiccl's NCCL plugin was not built: NCCL tuning is off, and all else works")
            raise  # setuptools carries on, because the extension is optional.


setup(
    cmdclass={"build_ext": BuildPlugin},
    ext_modules=[
        Extension(
            "dynamiccl.nccl.libdynamiccl_tuner",
            sources=sorted(map(str, SOURCE.glob("*.c"))),
            depends=sorted(map(str, SOURCE.glob("*.h"))),
            extra_compile_args=["-std=c11", "-O2", "-pthread", "-fvisibility=hidden"],
            # NCCL may close the library and open it again, and each load would use up a thread key.
            extra_link_args=["-pthread", "-Wl,-z,nodelete"],
            optional=True,
        )
    ],
)
