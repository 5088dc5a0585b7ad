"""Usage: judge.py IMAGE PROBLEM SOLUTION...   Judges C++ and Python solutions to an ICPC problem package."""

import sys
from pathlib import Path

import yaml

from pinfold import Client, Problem
from pinfold.protocols.decoding import decode_names

LIMITS = {"vcpu": 1, "exact": True}
CRASHES = ("exited", "signaled", "out_of_disk")
ENDINGS = {"cpu_limit": "TLE", "timeout": "TLE", "out_of_memory": "MLE", "output_limit": "OLE"}
ACCEPTED, REJECTED, SUFFIXES = 42, 43, (".in", ".ans")


def build(client, image, source):
    """A command and the files that it needs, or None if the source does not compile."""
    found = [path for path in (source, *sorted(source.rglob("*"))) if path.is_file()]
    files = {path.name: path.read_bytes() for path in found}
    if sources := [f"./{name}" for name in files if name.endswith((".cc", ".cpp"))]:
        done = client.run(["g++", "-O2", *sources], image=image, files=files, outputs=["a.out"], **LIMITS)
        if done.ending in ("lost", "cancelled", "failed_to_start"):
            sys.exit(f"Could not compile {source}: {done.ending}. {done.detail}")
        binary = [{"path": "a.out", "blob": file.content_hash} for file in done.run.evidence]
        return ("./a.out", binary) if done.passed else None
    if [path.suffix for path in found] != [".py"]:
        sys.exit(f"{source} is neither C++ nor one Python file.")
    return "python3 main.py", [{"path": "main.py", "blob": client.blobs.upload(found[0].read_bytes()).blob}]


def plain(path):
    """Test data as solutions expect it, however it was saved: UTF-8, with LF and no byte order mark."""
    text = decode_names(path.read_bytes()).replace("\r\n", "\n").replace("\r", "\n")
    return text.encode(errors="surrogateescape")


def verdict(step):
    judge = step.interactor
    if judge and judge.exit_code != ACCEPTED and step.interactor_ended_first:
        return "WA" if judge.exit_code == REJECTED else "JE"  # Whatever the solution did once it was alone.
    if step.ending != "exited" or step.exit_code:
        return "RTE" if step.ending in CRASHES else ENDINGS.get(step.ending, "JE")
    if judge:
        return {ACCEPTED: "AC", REJECTED: "WA"}.get(judge.exit_code, "JE")
    return "AC" if step.matched else "WA"


def main(image, problem, *solutions):
    client, problem = Client(), Path(problem)
    with (problem / "problem.yaml").open("rb") as file:
        config = yaml.safe_load(file) or {}
    limits, flags = config.get("limits") or {}, config.get("validator_flags") or ""
    seconds, memory = float(limits.get("time_limit", 1)), int(limits.get("memory", 2048))
    interactive = "interactive" in str([config.get("type"), config.get("validation")])
    validator = min([*problem.glob("output_validators/*"), *problem.glob("output_validator")], default=None)
    if not interactive and (validator or flags not in ("", "case_sensitive")):
        sys.exit("This example takes the default validator with no tolerance, or an interactive one.")
    if not (cases := sorted(problem.glob("data/s*/**/*.in"))):
        sys.exit(f"{problem} has no .in files in data/sample or data/secret.")
    if interactive and not (validator := validator and build(client, image, validator)):
        sys.exit(f"{problem} needs an output validator that compiles.")
    # CPU time decides. The wall time only ends a solution that sleeps, so it is generous on a busy host.
    each = {"cpu_seconds": seconds, "timeout_seconds": 5 * seconds + 2, "memory_mb": memory}
    steps = [each | {"name": case.stem, "output_mb": float(limits.get("output", 8))} for case in cases]
    for step, case in zip(steps, cases, strict=True):
        given, answer = ({"blob": client.blobs.upload(plain(case.with_suffix(s))).blob} for s in SUFFIXES)
        if interactive:
            files = [*validator[1], {"path": "in", **given}, {"path": "ans", **answer}]
            step["interactor"] = {"command": [*validator[0].split(), "in", "ans", "./"], "files": files}
        else:
            step |= {"stdin": given, "expect": answer}
    whole = LIMITS | {"memory_mb": memory + 256, "timeout_seconds": min(3600, len(cases) * (5 * seconds + 7))}
    for solution in solutions:
        if not (program := build(client, image, Path(solution))):
            print(solution, "CE")
            continue
        command = {"command": ["sh", "-c", f"ulimit -s {memory * 1024}; exec {program[0]}"]}
        request = {"kind": "command", "image": image, "limits": whole, "files": program[1], "retries": 2}
        run = client.runs.submit(request | {"steps": [step | command for step in steps]})
        while (run := client.runs.get(run.id, wait=60)).outcome is None:
            pass
        result = "AC" if run.steps else "JE"
        for index, (step, case) in enumerate(zip(run.steps, cases, strict=False)):
            found = verdict(step)
            if found == "WA" and not (interactive or flags):  # The default validator ignores case.
                answer = plain(case.with_suffix(".ans")).lower().split()
                found = "AC" if client.runs.stdout(run.id, index).lower().split() == answer else "WA"
            if found != "AC":
                result = f"{found} on {step.name}"
                break
        print(solution, result, flush=True)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:]) if len(sys.argv) > 3 else sys.exit(__doc__)
    except (OSError, ValueError, yaml.YAMLError, Problem) as error:
        sys.exit(f"Could not judge {sys.argv[2]}: {error}")
