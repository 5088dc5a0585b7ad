"""A real program in each language, compiled and run in a sandbox by Debian's toolchain."""

import functools
import textwrap

import pytest

from tests.support import toolchains
from tests.support.guests import output, shell
from tests.system.wheels import pip

pytestmark = [pytest.mark.system, pytest.mark.timeout(900)]

ONE_CORE = {"vcpu": 1, "memory_mb": 1024, "exact": True}
#: Each adds up its input in a thread, goes through a file, and says how many processors it counts.
PROGRAMS = {
    "main.c": (
        "gcc",
        "gcc -pthread -fsanitize=address,undefined main.c && ./a.out",
        r"""
        #include <pthread.h>
        #include <stdio.h>
        #include <unistd.h>
        static long sum;
        static void *add(void *file) { for (long n; scanf("%ld", &n) == 1;) fprintf(file, "%ld\n", n); return 0; }
        int main(void) {
            FILE *file = tmpfile();
            pthread_t thread;
            if (pthread_create(&thread, 0, add, file) || pthread_join(thread, 0)) return 1;
            rewind(file);
            for (long n; fscanf(file, "%ld", &n) == 1;) sum += n;
            printf("%ld %ld\n", sum, sysconf(_SC_NPROCESSORS_ONLN));
        }
        """,
    ),
    "main.cpp": (
        "gcc",
        "g++ -std=c++20 main.cpp && ./a.out",
        """
        #include <fstream>
        #include <future>
        #include <iostream>
        int main() {
            auto add = [] { long s = 0; for (long n; std::cin >> n;) s += n; return s; };
            auto sum = std::async(std::launch::async, add);
            std::ofstream("/tmp/sum") << sum.get();
            std::cout << std::ifstream("/tmp/sum").rdbuf() << ' ' << std::thread::hardware_concurrency();
        }
        """,
    ),
    "main.py": (
        "gcc",
        "python3 main.py",
        """
        import multiprocessing, os, sys, tempfile
        with multiprocessing.Pool() as pool, tempfile.TemporaryFile("w+") as file:
            print(sum(pool.map(int, sys.stdin.read().split())), len(multiprocessing.active_children()), file=file)
            file.seek(0)
            print(file.read())
        """,
    ),
    "main.go": (
        "go",
        "go run main.go",
        """
        package main
        import ("fmt"; "os"; "runtime")
        func main() {
            sums := make(chan int)
            go func() {
                sum, n := 0, 0
                for { if _, err := fmt.Scan(&n); err != nil { sums <- sum; return }; sum += n }
            }()
            os.WriteFile("/tmp/sum", []byte(fmt.Sprint(<-sums)), 0o600)
            text, _ := os.ReadFile("/tmp/sum")
            fmt.Println(string(text), runtime.GOMAXPROCS(0))
        }
        """,
    ),
    "main.rs": (
        "rust",
        "rustc main.rs && ./main",
        """
        use std::{fs, io, process::Command, thread};
        fn main() -> io::Result<()> {
            let add = || io::stdin().lines().map(|line| line.unwrap().parse::<i64>().unwrap()).sum::<i64>();
            fs::write("/tmp/sum", thread::spawn(add).join().unwrap().to_string())?;
            // `available_parallelism` reads cgroup v1 only from Rust 1.64 on.
            let count = String::from_utf8(Command::new("nproc").output()?.stdout).unwrap();
            print!("{} {count}", fs::read_to_string("/tmp/sum")?);
            Ok(())
        }
        """,
    ),
    "Main.java": (
        "java",
        "javac Main.java && java Main",
        """
        import java.nio.file.*;
        public class Main {
            public static void main(String[] arguments) throws Exception {
                long sum = new java.util.Scanner(System.in).tokens().parallel().mapToLong(Long::parseLong).sum();
                Path file = Files.writeString(Files.createTempFile("sum", ""), "" + sum);
                System.out.println(Files.readString(file) + " " + Runtime.getRuntime().availableProcessors());
            }
        }
        """,
    ),
    "main.mjs": (
        "node",
        "node main.mjs",
        """
        import { execSync } from "node:child_process";
        import { readFileSync } from "node:fs";
        import { createServer } from "node:http";
        const sum = readFileSync(0, "utf8").split("\\n").reduce((total, line) => total + Number(line), 0);
        const server = createServer((_, reply) => reply.end(`${sum} ${execSync("nproc")}`));
        server.listen(0, "127.0.0.1", async () => {
            console.log(await (await fetch(`http://localhost:${server.address().port}`)).text());
            process.exit();
        });
        """,
    ),
}


@pytest.fixture(scope="module")
def client(daemon):
    with daemon.tenant() as shared:
        yield shared


@pytest.fixture(scope="module")
def image(client):
    return functools.cache(functools.partial(toolchains.image, client))


def source(filename, text):
    return [{"filename": filename, "text": textwrap.dedent(text)}]


@pytest.mark.parametrize("filename", PROGRAMS)
def test_a_program_is_built_and_runs_and_counts_one_processor(client, image, filename):
    toolchain, script, text = PROGRAMS[filename]
    fields = {"files": source(filename, text), "stdin": {"text": "40\n2\n"}, "limits": ONE_CORE}
    done = shell(client, script, image=image(toolchain), env={"NODE_NO_WARNINGS": "1"}, **fields)
    assert output(done) == "42 1"


def test_java_sizes_its_heap_from_the_shape_or_from_its_steps_limit(client, image):
    text = """
        public class Main {
            public static void main(String[] arguments) {
                byte[][] held = new byte[600][];
                for (int i = 0; i < 20000; i++) held[i % 600] = new byte[100_000];
                System.out.println(Runtime.getRuntime().maxMemory() >> 20);
            }
        }
    """
    limits = ONE_CORE | {"memory_mb": 256}
    done = shell(
        client, "java Main.java", image=image("java"), files=source("Main.java", text), limits=limits
    )
    assert 60 < int(output(done)) <= 128

    steps = [{"command": ["java", "Main.java"], "memory_mb": 256}]
    request = {"kind": "command", "image": image("java"), "files": source("Main.java", text), "steps": steps}
    (step,) = client.runs.submit(request | {"limits": limits | {"memory_mb": 2048}}, wait=120).steps
    assert (step.ending, step.stdout.text.strip()) == ("exited", output(done))


def test_numpy_installs_and_runs_in_the_built_in_image(client, tmp_path):
    pip("download", "--only-binary=:all:", "--dest", tmp_path, "numpy")
    (wheel,) = tmp_path.iterdir()
    files = [{"filename": wheel.name, "blob": client.blobs.upload(wheel.read_bytes()).blob}]
    script = """pip install -q --no-compile --no-index --find-links . numpy 2>/dev/null &&
        python3 -c 'import numpy; print(round(numpy.linalg.det(numpy.diag([6, 7]))))'"""
    assert output(shell(client, script, files=files, limits=ONE_CORE)) == "42"
