"""The builtin checkers' names, and the inputs that each one takes."""

from dataclasses import dataclass

PREFIX = "tfp-builtin/"


@dataclass(frozen=True, slots=True)
class Builtin:
    module: str
    role: str
    slot: str


BUILTINS = {
    "tfp-builtin/json-schema-check:1": Builtin("json_schema", role="document", slot="document_schema"),
    "tfp-builtin/sat-assignment-check:1": Builtin("sat_assignment", role="assignment", slot="formula"),
}


def builtin_faults(name: str, roles: list[str], slots: list[str]) -> list[str]:
    """Why the builtin `name` cannot run on these artifact roles and reference slots."""
    if (builtin := BUILTINS.get(name)) is None:
        return [f"names no builtin; use {' or '.join(BUILTINS)}"]
    faults = []
    if builtin.role not in roles:
        faults.append(f"{name} reads the artifact {builtin.role!r}; add that role")
    if builtin.slot not in slots:
        faults.append(f"{name} reads the reference {builtin.slot!r}; add that key")
    return faults
