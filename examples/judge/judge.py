"""Usage: judge.py IMAGE PROBLEM SOLUTION...   Judges C++ and Python solutions to an ICPC problem package."""

import sys
from pathlib import Path

import yaml

from pinfold import Client

LIMITS = {"vcpu": 1, "exact": True}
ENDINGS = {
    "cpu_limit": "TLE",
    "timeout": "TLE",
    "out_of_memory": "MLE",
    "output_limit": "OLE",
    "signaled": "RTE",
}
ACCEPTED, REJECTED = 42, 43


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
    return "python3 main.py", [{"path": "main.py", **upload(client, found[0])}]


def upload(client, path):
    return {"blob": client.blobs.upload(path.read_bytes()).blob}


def verdict(step):
    judge = step.interactor
    if judge and judge.exit_code == REJECTED and step.interactor_ended_first:
        return "WA"  # Whatever the solution did once it was left alone.
    if step.ending != "exited" or step.exit_code:
        return "RTE" if step.exit_code or step.ending == "out_of_disk" else ENDINGS.get(step.ending, "JE")
    if judge:
        return {ACCEPTED: "AC", REJECTED: "WA"}.get(judge.exit_code, "JE")
    return "AC" if step.matched else "WA"


def main(image, problem, *solutions):
    client, problem = Client(), Path(problem)
    config = yaml.safe_load((problem / "problem.yaml").read_bytes()) or {}
    limits, flags = config.get("limits") or {}, config.get("validator_flags", "")
    seconds, memory = limits.get("time_limit", 1), limits.get("memory", 2048)
    interactive = "interactive" in str([config.get("type"), config.get("validation")])
    validator = next(problem.glob("output_validators/*"), None) or next(
        problem.glob("output_validator"), None
    )
    if not interactive and (validator or flags not in ("", "case_sensitive")):
        sys.exit("This example takes the default validator with no tolerance, or an interactive one.")
    if not (cases := sorted(problem.glob("data/s*/**/*.in"))):
        sys.exit(f"{problem} has no .in files in data/sample or data/secret.")
    if interactive and not (validator := validator and build(client, image, validator)):
        sys.exit(f"{problem} needs an output validator that compiles.")
    # CPU time decides. The wall time only ends a solution that sleeps, so it is generous on a busy host.
    each = {"cpu_seconds": seconds, "timeout_seconds": 5 * seconds + 2, "memory_mb": memory}
    steps = [each | {"name": case.stem, "output_mb": limits.get("output", 8)} for case in cases]
    for step, case in zip(steps, cases, strict=True):
        given, answer = upload(client, case), upload(client, case.with_suffix(".ans"))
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
                answer = case.with_suffix(".ans").read_bytes().lower().split()
                found = "AC" if client.runs.stdout(run.id, index).lower().split() == answer else "WA"
            if found != "AC":
                result = f"{found} on {step.name}"
                break
        print(solution, result, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 3 else sys.exit(__doc__)
