/*
 * The init: it launches processes, reaps them and their orphans, and stamps the end of each with its own clock.
 *
 * While a guest lives, it waits for no child that it has not killed. The guest could stop that child, even
 * before its exec.
 */
#include "pinfold-init.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/msg.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/sem.h>
#include <sys/shm.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

/*
 * After stdin, stdout and stderr comes a file of C strings: groups, the folder, the arguments, the environment.
 * Last come the files through which the process joins cgroups of its own, if it has any. Unused places hold -1.
 */
enum { STRINGS = 3, CGROUPS, LAUNCH_FDS = CGROUPS + 4 };

enum { GROUPS, FOLDER, ARGV };
enum { MAX_GROUPS = 256 };

static struct process {
    pid_t pid; /* 0 while the slot is free */
    uid_t user;
    bool login, kill_others, killed;
    int64_t started_ns;
} processes[MAX_PROCESSES];

static int64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

static struct message recv_message(int fds[LAUNCH_FDS])
{
    struct message message;
    struct iovec data = {&message, sizeof message};
    _Alignas(struct cmsghdr) char rights[CMSG_SPACE(LAUNCH_FDS * sizeof(int))];
    struct msghdr header = {
        .msg_iov = &data, .msg_iovlen = 1, .msg_control = rights, .msg_controllen = sizeof rights};
    if (recvmsg(CONTROL, &header, MSG_CMSG_CLOEXEC) != sizeof message)
        _exit(0);
    if (message.process < 0 || message.process >= MAX_PROCESSES)
        _exit(1);
    if (message.kind == LAUNCH) {
        struct cmsghdr *passed = CMSG_FIRSTHDR(&header);
        if (!passed || passed->cmsg_len < CMSG_LEN(CGROUPS * sizeof(int)) || header.msg_flags & MSG_CTRUNC)
            _exit(1);
        memset(fds, -1, LAUNCH_FDS * sizeof(int));
        memcpy(fds, CMSG_DATA(passed), passed->cmsg_len - CMSG_LEN(0));
    }
    return message;
}

/* Split a launch's text into an array: groups, folder, argv, NULL, environment, NULL. The caller frees it. */
static char **split_strings(char *text, size_t size, int argc)
{
    size_t count = 0;
    for (size_t at = 0; at < size; at++)
        count += !text[at];
    char **strings = calloc(count + 2, sizeof *strings);
    count = 0;
    for (char *at = text; strings && at < text + size; at += strlen(at) + 1) {
        strings[count++] = at;
        if (count == ARGV + (size_t)argc)
            count++;
    }
    return strings;
}

/* The child holds the control socket until its exec, and is not dumpable, so this is still the init's word. */
static _Noreturn void fail_launch(enum kind kind, int process)
{
    send_message((struct message){.kind = kind, .process = process, .value = errno});
    _exit(127);
}

/*
 * The kernel asks who opened a cgroup's file, so the init opens each again, in place. Its child could too, but the
 * kernel would have to make that child's folder in /proc, and remove it again.
 */
static bool reopen_cgroups(int fds[LAUNCH_FDS])
{
    for (int i = CGROUPS; i < LAUNCH_FDS && fds[i] >= 0; i++) {
        char path[32];
        snprintf(path, sizeof path, "/proc/self/fd/%d", fds[i]);
        int fd = open(path, O_WRONLY | O_CLOEXEC);
        if (fd < 0)
            return false;
        close(fds[i]);
        fds[i] = fd;
    }
    return true;
}

/* A change of user makes a process dumpable again on hosts that set fs.suid_dumpable. */
static bool set_users(uid_t real_and_effective, uid_t saved)
{
    return syscall(SYS_setresuid, real_and_effective, real_and_effective, saved) == 0 && prctl(PR_SET_DUMPABLE, 0) == 0;
}

/* Set the supplementary groups from numbers with spaces between them. */
static bool set_groups(char *text)
{
    gid_t groups[MAX_GROUPS];
    int count = 0;
    while (*text && count < MAX_GROUPS)
        groups[count++] = strtoul(text, &text, 10);
    return syscall(SYS_setgroups, count, groups) == 0;
}

static _Noreturn void become_guest(struct message order, int fds[LAUNCH_FDS], char **strings)
{
    setsid();
    umask(order.flags & UMASK_BITS);
    for (int i = CGROUPS; i < LAUNCH_FDS && fds[i] >= 0; i++)
        if (write(fds[i], "0", 1) != 1)
            fail_launch(NOT_CONFINED, order.process);
    gid_t group = order.group;
    bool login = order.flags & LOGIN;
    if ((order.flags & TERMINAL && ioctl(fds[0], TIOCSCTTY, 0) < 0) || (login && !set_groups(strings[GROUPS])))
        fail_launch(NOT_CONFINED, order.process);
    if ((order.user || login) && (syscall(SYS_setresgid, group, group, group) < 0 || !set_users(order.user, order.user)))
        fail_launch(NOT_CONFINED, order.process);
    if (chdir(strings[FOLDER]) < 0)
        fail_launch(NO_FOLDER, order.process);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    if (dup2(fds[0], 0) == 0 && dup2(fds[1], 1) == 1 && dup2(fds[2], 2) == 2) {
        if (order.flags & FILE_TOOL) {
            close_from(CONTROL);
            file_tool(strings + ARGV);
        }
        execvp(strings[ARGV], strings + ARGV);
    }
    fail_launch(NO_PROGRAM, order.process);
}

static pid_t start_child(struct message order, int fds[LAUNCH_FDS], char **strings)
{
    environ = strings + ARGV + order.value + 1; /* execvp searches the guest's PATH */
    siginfo_t ignored;
    bool alone = waitid(P_ALL, 0, &ignored, WEXITED | WNOHANG | WNOWAIT | __WALL) < 0 && errno == ECHILD;
    /* vfork is quicker, but waits for the exec. That is safe only while there is no guest to stop the child. */
    pid_t child = alone && !(order.flags & FILE_TOOL) ? vfork() : fork();
    if (child == 0)
        become_guest(order, fds, strings);
    return child;
}

static void launch(struct message order, int fds[LAUNCH_FDS])
{
    int64_t started_ns = now_ns();
    struct stat file;
    char *text = fstat(fds[STRINGS], &file) < 0 ? MAP_FAILED
                                                : mmap(NULL, file.st_size, PROT_READ, MAP_PRIVATE, fds[STRINGS], 0);
    char **strings = text == MAP_FAILED ? NULL : split_strings(text, file.st_size, order.value);
    enum kind failure = strings && !reopen_cgroups(fds) ? NOT_CONFINED : NO_PROGRAM;
    pid_t child = strings && failure != NOT_CONFINED ? start_child(order, fds, strings) : -1;
    if (child < 0) {
        send_message((struct message){.kind = failure, .process = order.process, .value = errno});
        send_message((struct message){.kind = ENDED, .process = order.process});
    } else {
        processes[order.process] =
            (struct process){child, order.user, order.flags & LOGIN, order.flags & KILL_OTHERS, false, started_ns};
        if (order.flags & TELL_PID)
            send_message((struct message){.kind = STARTED, .process = order.process, .value = child});
    }
    environ = NULL;
    free(strings);
    if (text != MAP_FAILED)
        munmap(text, file.st_size);
    for (int i = 0; i < LAUNCH_FDS && fds[i] >= 0; i++)
        close(fds[i]);
}

static void signal_group(struct process *process, int number)
{
    process->killed |= number == SIGKILL;
    /* A child that was stopped before its setsid has no group yet. */
    if (process->pid && kill(-process->pid, number) < 0)
        kill(process->pid, number);
}

static void reap(int options);

/* System V objects outlive their makers, and would keep a later step's memory. Those of another user stay. */
static void remove_ipc_objects(void)
{
    union {
        struct shm_info segments;
        struct msginfo queues;
        struct seminfo sets;
        struct shmid_ds segment;
        struct msqid_ds queue;
        struct semid_ds set;
    } any;
    union semun {
        struct semid_ds *set;
    } into = {&any.set};
    for (int at = shmctl(0, SHM_INFO, &any.segment); at >= 0; at--)
        shmctl(shmctl(at, SHM_STAT_ANY, &any.segment), IPC_RMID, NULL);
    for (int at = msgctl(0, MSG_INFO, &any.queue); at >= 0; at--)
        msgctl(msgctl(at, MSG_STAT_ANY, &any.queue), IPC_RMID, NULL);
    for (int at = semctl(0, 0, SEM_INFO, into); at >= 0; at--)
        semctl(semctl(at, 0, SEM_STAT_ANY, into), 0, IPC_RMID);
}

/* As that user, for a moment, the init can signal nobody else. Its saved id brings it back, and keeps tracers off. */
static void kill_user(uid_t user)
{
    if (!set_users(user, 0))
        die("take a guest's user");
    kill(-1, SIGKILL);
    remove_ipc_objects();
    if (!set_users(0, 0))
        die("leave a guest's user");
}

static void report_end(int number, int status, struct rusage usage)
{
    struct process ended = processes[number];
    int64_t wall_ns = now_ns() - ended.started_ns;
    processes[number].pid = 0;
    if (ended.kill_others && ended.user) {
        kill_user(ended.user);
    } else if (ended.kill_others) {
        kill(-1, SIGKILL);
        reap(0);
    }
    if (!ended.user && !ended.login)
        getrusage(RUSAGE_CHILDREN, &usage);
    send_message((struct message){
        .kind = ENDED, .process = number, .value = status, .flags = ended.killed,
        .wall_ns = wall_ns, .max_rss_kib = usage.ru_maxrss, .written_blocks = usage.ru_oublock});
}

static void reap(int options)
{
    int status;
    struct rusage usage;
    for (pid_t pid; (pid = wait4(-1, &status, options | __WALL, &usage)) > 0;)
        for (int number = 0; number < MAX_PROCESSES; number++)
            /* A guest can make the init its tracer, which then hears of stops too. */
            if (processes[number].pid == pid && !WIFSTOPPED(status))
                report_end(number, status, usage);
}

/* Reset the signals, and return a descriptor that is readable when a child has ended. */
static int reset_signals(void)
{
    /* Ignored signals survive exec. Python ignores two, and glibc two that its own wrapper will not reset. */
    static const uint64_t default_action[8];
    for (int number = 1; number < NSIG; number++)
        syscall(SYS_rt_sigaction, number, default_action, NULL, sizeof(uint64_t));
    sigset_t child;
    sigemptyset(&child);
    sigaddset(&child, SIGCHLD);
    sigprocmask(SIG_SETMASK, &child, NULL);
    return signalfd(-1, &child, SFD_CLOEXEC);
}

int init(void)
{
    if (prctl(PR_SET_DUMPABLE, 0) < 0 || fcntl(CONTROL, F_SETFD, FD_CLOEXEC) < 0)
        die("guard the control socket");
    close_from(CONTROL + 1);
    int children = reset_signals();
    if (children < 0)
        die("signalfd");
    send_message((struct message){.kind = READY});

    struct pollfd events[] = {{children, POLLIN, 0}, {CONTROL, POLLIN, 0}};
    for (;;) {
        if (poll(events, 2, -1) < 0) {
            if (errno == EINTR)
                continue;
            die("poll");
        }
        /* Ends come first, so that a process which has ended is never taken for one that was killed. */
        if (events[0].revents) {
            struct signalfd_siginfo ignored;
            if (read(children, &ignored, sizeof ignored) < 0)
                die("read signals");
            reap(WNOHANG);
        }
        if (events[1].revents) {
            int fds[LAUNCH_FDS];
            struct message order = recv_message(fds);
            if (order.kind == LAUNCH)
                launch(order, fds);
            else
                signal_group(&processes[order.process], order.value);
        }
    }
}
