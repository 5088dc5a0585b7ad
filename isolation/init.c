/*
 * The two small processes that every sandbox has. Both are this one static program.
 *
 *   daemon
 *     `- keeper             outside the sandbox: `pinfold-init keep OPTION... -- RUNTIME ARG...`
 *          |- runtime       starts in the sandbox's cgroup, builds the container and exits
 *          `- init          pid 1 of the container, adopted by the keeper: `pinfold-init`
 *               `- guest    the command, and whatever it starts
 *
 * The keeper reaps the runtime and the init, so the daemon has one child for each sandbox and adopts nothing.
 *
 * Descriptor 3 of both is one end of a packet socket whose other end is the daemon's. Every packet is a
 * `struct message`; control.py is the other side. The guest never holds that socket and cannot take it from
 * the init, which is not dumpable. The init exits when the socket closes, and the kernel then kills the rest.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/sched.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

/* The keeper gets the runtime's program as a descriptor. runtime.py says why. */
enum { CONTROL = 3, PROGRAM };

enum kind {
    CREATED = 1, /* keeper: the runtime has gone; value is the init's pid */
    READY,       /* init: waiting for the launch */
    LAUNCH,      /* daemon: value is argc, extra the umask; carries the descriptors below */
    SIGNAL,      /* daemon: send signal `value` to the main process */
    NO_FOLDER,   /* init: chdir failed with errno `value` */
    NO_PROGRAM,  /* init: exec failed with errno `value` */
    ENDED,       /* init: every guest process is dead; value is the wait status, extra the largest RSS in KiB */
};

/* After stdin, stdout and stderr comes a file of C strings: the folder, the arguments, the environment. */
enum { STRINGS = 3, LAUNCH_FDS };

struct message {
    int32_t kind, value, extra;
};

static void complain(const char *what)
{
    dprintf(STDERR_FILENO, "pinfold-init: %s: %s\n", what, strerror(errno));
}

static _Noreturn void die(const char *what)
{
    complain(what);
    _exit(1);
}

static void tell(enum kind kind, int value, int extra)
{
    struct message message = {kind, value, extra};
    /* If the daemon has gone, the init learns it from its next read. */
    send(CONTROL, &message, sizeof message, MSG_NOSIGNAL);
}

static void close_from(unsigned first)
{
    if (syscall(SYS_close_range, first, ~0U, 0) < 0)
        die("close_range");
}

/* The init */

static struct message hear(int fds[LAUNCH_FDS])
{
    struct message message;
    struct iovec data = {&message, sizeof message};
    _Alignas(struct cmsghdr) char rights[CMSG_SPACE(LAUNCH_FDS * sizeof(int))];
    struct msghdr header = {
        .msg_iov = &data, .msg_iovlen = 1, .msg_control = rights, .msg_controllen = sizeof rights};
    if (recvmsg(CONTROL, &header, MSG_CMSG_CLOEXEC) != sizeof message)
        _exit(0);
    if (fds) {
        struct cmsghdr *passed = CMSG_FIRSTHDR(&header);
        if (message.kind != LAUNCH || !passed || passed->cmsg_len != CMSG_LEN(LAUNCH_FDS * sizeof(int)))
            _exit(1);
        memcpy(fds, CMSG_DATA(passed), LAUNCH_FDS * sizeof(int));
    }
    return message;
}

/* The folder, argv, NULL, the environment, NULL. */
static char **read_strings(int fd, int argc)
{
    struct stat file;
    if (fstat(fd, &file) < 0)
        die("fstat");
    char *text = mmap(NULL, file.st_size, PROT_READ, MAP_PRIVATE, fd, 0);
    char **strings = calloc(file.st_size + 2, sizeof *strings);
    if (text == MAP_FAILED || !strings)
        die("read the launch");
    int count = 0;
    for (char *at = text; at < text + file.st_size; at += strlen(at) + 1) {
        strings[count++] = at;
        if (count == 1 + argc)
            count++;
    }
    return strings;
}

static _Noreturn void refuse(enum kind kind, int error)
{
    tell(kind, error, 0);
    _exit(0);
}

static pid_t launch(void)
{
    int fds[LAUNCH_FDS];
    struct message order = hear(fds);
    char **strings = read_strings(fds[STRINGS], order.value);
    char **argv = strings + 1;
    environ = argv + order.value + 1; /* execvp searches the guest's PATH */
    umask(order.extra);
    if (chdir(strings[0]) < 0)
        refuse(NO_FOLDER, errno);

    sigset_t none;
    sigemptyset(&none);
    /* vfork shares memory until the exec, so only the init's own code can have set this. */
    static volatile int error;
    pid_t child = vfork();
    if (child == 0) {
        setsid();
        sigprocmask(SIG_SETMASK, &none, NULL);
        if (dup2(fds[0], 0) == 0 && dup2(fds[1], 1) == 1 && dup2(fds[2], 2) == 2)
            execvp(argv[0], argv);
        error = errno;
        _exit(127);
    }
    if (child < 0 || error)
        refuse(NO_PROGRAM, child < 0 ? errno : error);
    for (int i = 0; i < LAUNCH_FDS; i++)
        close(fds[i]);
    return child;
}

static int await_main(pid_t main_pid, int children)
{
    struct pollfd events[] = {{CONTROL, POLLIN, 0}, {children, POLLIN, 0}};
    for (;;) {
        if (poll(events, 2, -1) < 0) {
            if (errno == EINTR)
                continue;
            die("poll");
        }
        if (events[0].revents)
            kill(main_pid, hear(NULL).value);
        struct signalfd_siginfo ignored;
        if (events[1].revents && read(children, &ignored, sizeof ignored) < 0)
            die("read signals");
        int status;
        for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG | __WALL)) > 0;)
            if (pid == main_pid)
                return status;
    }
}

static int init(void)
{
    if (prctl(PR_SET_DUMPABLE, 0) < 0 || fcntl(CONTROL, F_SETFD, FD_CLOEXEC) < 0)
        die("guard the control socket");
    close_from(CONTROL + 1);
    /* Ignored signals survive exec. Python ignores two, and glibc two that its own wrapper will not reset. */
    static const uint64_t default_action[8];
    for (int number = 1; number < NSIG; number++)
        syscall(SYS_rt_sigaction, number, default_action, NULL, sizeof(uint64_t));
    sigset_t child;
    sigemptyset(&child);
    sigaddset(&child, SIGCHLD);
    sigprocmask(SIG_SETMASK, &child, NULL);
    int children = signalfd(-1, &child, SFD_CLOEXEC);
    if (children < 0)
        die("signalfd");
    tell(READY, 0, 0);

    int status = await_main(launch(), children);

    /* Reporting now, rather than by exiting, spares the daemon the wait for the namespaces' teardown. */
    kill(-1, SIGKILL);
    while (waitpid(-1, NULL, __WALL) > 0 || errno == EINTR)
        ;
    struct rusage usage;
    getrusage(RUSAGE_CHILDREN, &usage);
    tell(ENDED, status, usage.ru_maxrss);
    /* The teardown would compete with the daemon's reply, so it waits until the daemon lets go. */
    for (;;)
        hear(NULL);
}

/* The keeper */

static bool put(int folder, const char *path, const char *text)
{
    int fd = openat(folder, path, O_WRONLY | O_CLOEXEC);
    return fd >= 0 && write(fd, text, strlen(text)) >= 0 && close(fd) == 0;
}

/* Options are pairs of words, up to "--". This gives the value of the next pair called `name`. */
static char *next_option(char ***options, const char *name)
{
    for (; strcmp(**options, "--"); *options += 2)
        if (!strcmp(**options, name)) {
            *options += 2;
            return (*options)[-1];
        }
    return NULL;
}

static char *option(char **options, const char *name)
{
    return next_option(&options, name);
}

/* Moving a whole process between cgroups waits for an RCU grace period. Neither way here does. */
static pid_t fork_into_cgroup(char **options)
{
    char *unified = option(options, "cgroup");
    if (!unified) {
        pid_t child = fork();
        for (char *tasks; child == 0 && (tasks = next_option(&options, "tasks"));)
            if (!put(AT_FDCWD, tasks, "0"))
                die(tasks);
        return child;
    }
    int folder = open(unified, O_DIRECTORY | O_CLOEXEC);
    if (folder < 0)
        die(unified);
    struct clone_args into = {.flags = CLONE_INTO_CGROUP, .exit_signal = SIGCHLD, .cgroup = folder};
    pid_t child = syscall(SYS_clone3, &into, sizeof into);
    /* A container that the daemon itself runs in may hide clone3. */
    if (child < 0 && errno == ENOSYS && (child = fork()) == 0 && !put(folder, "cgroup.procs", "0"))
        die(unified);
    return child;
}

/* Make a tree of mounts read-only for this process and its children. */
static void seal(const char *path)
{
    enum { READ_ONLY = 1, RECURSIVE = 0x8000, MOUNT_SETATTR = 442 };
    uint64_t attributes[4] = {READ_ONLY};
    if (syscall(SYS_unshare, CLONE_NEWNS) < 0 ||
        syscall(MOUNT_SETATTR, AT_FDCWD, path, RECURSIVE, attributes, sizeof attributes) < 0)
        die(path);
}

static pid_t read_pid(const char *path)
{
    char text[16] = "";
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    return fd >= 0 && read(fd, text, sizeof text - 1) > 0 ? atoi(text) : -1;
}

/* /proc/sys/user shows the limits of the writer's own user namespace, and runtimes refuse to set them. */
static bool cap_counters(char **options, pid_t init_pid)
{
    int pidfd = syscall(SYS_pidfd_open, init_pid, 0);
    if (pidfd < 0 || syscall(SYS_setns, pidfd, CLONE_NEWUSER) < 0)
        return false;
    int folder = open("/proc/sys/user", O_DIRECTORY | O_CLOEXEC);
    for (char *setting; (setting = next_option(&options, "counter"));) {
        char *name = strsep(&setting, "=");
        if (!put(folder, name, setting))
            return false;
    }
    return true;
}

static int keep(char **options)
{
    char **command = options;
    while (strcmp(*command++, "--"))
        ;
    close_from(PROGRAM + 1);
    if (prctl(PR_SET_CHILD_SUBREAPER, 1) < 0)
        die("become a subreaper");
    pid_t runtime = fork_into_cgroup(options);
    if (runtime < 0)
        die("start the runtime in its cgroup");
    if (runtime == 0) {
        if (option(options, "seal"))
            seal(option(options, "seal"));
        fcntl(PROGRAM, F_SETFD, FD_CLOEXEC);
        fexecve(PROGRAM, command, environ);
        /* A wrapper script cannot be run that way. */
        execv(command[0], command);
        die(command[0]);
    }
    int status;
    bool created = waitpid(runtime, &status, 0) == runtime && status == 0;
    pid_t init_pid = read_pid(option(options, "pid-file"));
    if (created && cap_counters(options, init_pid)) {
        tell(CREATED, init_pid, 0);
    } else {
        if (created)
            complain("limit the sandbox in /proc/sys/user");
        /* This ends the init too, if there is one. It must still be reaped. */
        shutdown(CONTROL, SHUT_RDWR);
    }
    close_from(0);
    while (wait(NULL) > 0)
        ;
    return 0;
}

int main(int argc, char **argv)
{
    if (argc > 2 && !strcmp(argv[1], "keep"))
        return keep(argv + 2);
    /* Anywhere else, the init's kill(-1) would reach the caller's other processes. */
    if (getpid() == 1)
        return init();
    dprintf(STDERR_FILENO, "pinfold-init is a sandbox's first process. Only the daemon starts it.\n");
    return 2;
}
