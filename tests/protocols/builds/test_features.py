import pytest

from pinfold.protocols.builds import dockerfile, features
from pinfold.protocols.problems import Problem


def check(text, version="1.28.2", target=None):
    said = f"buildah version {version} (image-spec 1.1.0-rc2, runtime-spec 1.0.2-dev)"
    try:
        return features.check(dockerfile.instructions(text, {}, "amd64", target), said)
    except Problem as problem:
        return problem.detail


@pytest.mark.parametrize(
    ("line", "feature", "version"),
    [
        ("RUN <<EOF\necho a\nEOF", "here-document", "1.36"),
        ("run cat <<-'END.1' > /a\n\ta\n\tEND.1", "here-document", "1.36"),
        ("RUN cat << EOF\r\na\r\nEOF\r", "here-document", "1.36"),
        ("COPY <<a.txt /\nFROM no\na.txt", "here-document", "1.36"),
        ("COPY --chown=1 \\\n --link a b", "COPY --link", "1.41"),
        ("add --link=true a b", "ADD --link", "1.41"),
        ("COPY --parents a/b /", "COPY --parents", "1.40"),
        ("COPY --exclude=*.md . /", "COPY --exclude", "1.38"),
        ("ADD --checksum=sha256:0 a b", "ADD --checksum", "1.33"),
        ("HEALTHCHECK --start-interval=1s CMD true", "--start-interval", "1.37"),
        ("RUN --mount=type=secret,id=a,env=A true", "env=", "1.44"),
        ("RUN --mount=type=secret,id=a,required true", "required=true", "1.31"),
    ],
)
def test_newer_syntax_is_refused_with_its_line_and_the_version_that_has_it(line, feature, version):
    said = check(f"FROM a\n{line}\n")
    for part in ("buildah 1.28.2", "line 2 ", feature, f"needs buildah {version}", "[builds] buildah"):
        assert part in said
    assert check(f"FROM a\n{line}\n", f"{version}.0") is None


@pytest.mark.parametrize(
    "line",
    [
        "RUN echo $((1 <<N))",
        "RUN echo 'a <<b c' && \\\nb",
        "RUN cp --link a b",
        "RUN cat <<<word",
        "# COPY --link a b",
        "RUN --mount=type=secret,id=env,required=true true",
    ],
)
def test_what_only_looks_like_it_passes(line):
    assert check(f"FROM a\n{line}\n") is None


def test_a_flag_counts_only_in_a_stage_that_is_built():
    text = "FROM a AS new\nCOPY --link a b\nFROM a AS copy\nCOPY --from=0 a b\nFROM copy AS child\nFROM a"
    assert [bool(check(text, target=name)) for name in ("new", "copy", "child", None)] == [True] * 3 + [False]


@pytest.mark.parametrize(
    ("mount", "version", "is_safe"),
    [
        ("type=bind,source=a,target=/a", "1.28.2", False),
        ("from=0,target=/a", "1.43.0", False),
        ("type=bind,source=a,target=/a", "1.44.0", True),
        ("target=/a,type=cache", "1.28.2", True),
    ],
)
def test_cached_steps_are_not_used_where_buildah_would_miss_a_bound_files_change(mount, version, is_safe):
    instructions = dockerfile.instructions(f"FROM a\nFROM a\nRUN --mount={mount} true", {}, "amd64", None)
    assert features.cache_is_safe(instructions, f"buildah version {version}") is is_safe
