"""What pyproject.toml cannot say: the packages beneath each mapped folder, and how to compile the init."""

import os
import shlex
import subprocess
import tomllib
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

INIT_FOLDER = Path("isolation/init")
INIT_NAME = "pinfold-init"


def packages() -> list[str]:
    """Every folder counts, so that guest programs, migrations and pages ship beside the modules."""
    mapping = tomllib.loads(Path("pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
    found = []
    for package, top in mapping.items():
        for folder, children, _ in os.walk(top):
            children[:] = [name for name in children if name not in ("__pycache__", "node_modules")]
            children[:] = [name for name in children if "." not in name]
            found.append(".".join((package, *Path(folder).relative_to(top).parts)))
    return sorted(found)


class BuildWithInit(build_py):
    def run(self) -> None:
        super().run()
        folder = INIT_FOLDER.parent if self.editable_mode else Path(self.build_lib, "pinfold/isolation")
        # Static, because the init runs in images that have no C library, or another one.
        command = [*shlex.split(os.environ.get("CC", "cc")), "-static", "-Os", "-s"]
        try:
            subprocess.run([*command, "-o", folder / INIT_NAME, *sorted(INIT_FOLDER.glob("*.c"))], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise SystemExit(
                f"Could not compile {INIT_FOLDER}: {error}\n"
                "Install a C compiler and the static C library: apt-get install gcc libc6-dev"
            ) from error

    def get_output_mapping(self) -> dict[str, str]:
        # A strict editable install links only the files that are named here.
        mapping = super().get_output_mapping()
        if self.editable_mode:
            target = Path(self.build_lib, "pinfold/isolation", INIT_NAME)
            mapping[str(target)] = str(INIT_FOLDER.with_name(INIT_NAME))
        return mapping


class PlatformDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class PlatformWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        # The init ties the wheel to a processor, but to no Python.
        return "py3", "none", super().get_tag()[2]


setup(
    packages=packages(),
    distclass=PlatformDistribution,
    cmdclass={"build_py": BuildWithInit, "bdist_wheel": PlatformWheel},
)
