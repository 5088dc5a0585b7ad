"""Pinfold runs untrusted code for many tenants on one Linux host. This is its Python client."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pinfold.client import AsyncClient, Client
    from pinfold.link import Unreachable
    from pinfold.programs import Completed, Program
    from pinfold.protocols.api.files import Content, File
    from pinfold.protocols.api.runs import Artifact, CheckRequest, CommandRequest, ReferenceInput, Run
    from pinfold.protocols.api.steps import Interactor, Step, StepResult
    from pinfold.protocols.limits import CommandLimits, Limits
    from pinfold.protocols.problems import Problem
    from pinfold.sandbox import AsyncSandbox, Sandbox

__all__ = [
    "Artifact",
    "AsyncClient",
    "AsyncSandbox",
    "CheckRequest",
    "Client",
    "CommandLimits",
    "CommandRequest",
    "Completed",
    "Content",
    "File",
    "Interactor",
    "Limits",
    "Problem",
    "Program",
    "ReferenceInput",
    "Run",
    "Sandbox",
    "Step",
    "StepResult",
    "Unreachable",
]
_HOMES = {
    "client": ("AsyncClient", "Client"),
    "link": ("Unreachable",),
    "protocols.api.files": ("Content", "File"),
    "protocols.api.runs": ("Artifact", "CheckRequest", "CommandRequest", "ReferenceInput", "Run"),
    "programs": ("Completed", "Program"),
    "protocols.api.steps": ("Interactor", "Step", "StepResult"),
    "protocols.limits": ("CommandLimits", "Limits"),
    "protocols.problems": ("Problem",),
    "sandbox": ("AsyncSandbox", "Sandbox"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        # Import lazily, so that importing one part of the package does not load the others.
        for module, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"pinfold.{module}"), name)
        raise AttributeError(f"module 'pinfold' has no attribute {name!r}")
