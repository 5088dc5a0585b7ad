/* The shim: it starts the runtime in the sandbox's cgroup, and stays to reap the init. */
#include "pinfold-init.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/rtnetlink.h>
#include <linux/sched.h>
#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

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
    /* A container that the worker itself runs in may hide clone3. */
    if (child < 0 && errno == ENOSYS && (child = fork()) == 0 && !put(folder, "cgroup.procs", "0"))
        die(unified);
    return child;
}

/* Make a tree of mounts read-only for this process and its children. */
static void remount_read_only(const char *path)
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

static bool join_sandbox(pid_t init_pid)
{
    int pidfd = syscall(SYS_pidfd_open, init_pid, 0);
    return pidfd >= 0 && syscall(SYS_setns, pidfd, CLONE_NEWUSER | CLONE_NEWNET) == 0;
}

/* The kernel has done it when `send` returns. Errors are ignored, since a host may lack IPv6. */
static void add_to_loopback(int family, const uint8_t *address, size_t size)
{
    enum { LOOPBACK = 1 };
    struct { struct nlmsghdr header; struct ifaddrmsg what; struct rtattr key; uint8_t value[16]; } request = {
        {NLMSG_LENGTH(sizeof request.what + RTA_LENGTH(size)), RTM_NEWADDR, NLM_F_REQUEST | NLM_F_CREATE, 0, 0},
        {family, 8 * size, IFA_F_NODAD, RT_SCOPE_HOST, LOOPBACK},
        {RTA_LENGTH(size), IFA_LOCAL},
        {0}};
    memcpy(request.value, address, size);
    int fd = socket(AF_NETLINK, SOCK_RAW, NETLINK_ROUTE);
    send(fd, &request, request.header.nlmsg_len, 0);
    close(fd);
}

/*
 * With AI_ADDRCONFIG, glibc resolves no name in a family, not even localhost, unless the machine has an address
 * there besides 127.0.0.1 or ::1. These lead nowhere.
 */
static void add_addresses(void)
{
    add_to_loopback(AF_INET, (uint8_t[]){127, 0, 0, 2}, 4);
    add_to_loopback(AF_INET6, (uint8_t[16]){0xfd, [15] = 1}, 16);
}

/* /proc/sys/user shows the limits of the writer's own user namespace, and runtimes refuse to set them. */
static bool cap_counters(char **options)
{
    int folder = open("/proc/sys/user", O_DIRECTORY | O_CLOEXEC);
    for (char *setting; (setting = next_option(&options, "counter"));) {
        char *name = strsep(&setting, "=");
        if (!put(folder, name, setting))
            return false;
    }
    return true;
}

int shim(char **options)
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
        if (option(options, "read-only"))
            remount_read_only(option(options, "read-only"));
        fcntl(PROGRAM, F_SETFD, FD_CLOEXEC);
        fexecve(PROGRAM, command, environ);
        /* A wrapper script cannot be run that way. */
        execv(command[0], command);
        die(command[0]);
    }
    int status;
    bool created = waitpid(runtime, &status, 0) == runtime && status == 0;
    pid_t init_pid = read_pid(option(options, "pid-file"));
    if (created && join_sandbox(init_pid) && cap_counters(options)) {
        add_addresses();
        send_message((struct message){.kind = CREATED, .value = init_pid});
    } else {
        if (created)
            warn("limit the sandbox in /proc/sys/user");
        /* This ends the init too, if there is one. It must still be reaped. */
        shutdown(CONTROL, SHUT_RDWR);
    }
    close_from(0);
    while (wait(NULL) > 0)
        ;
    return 0;
}
