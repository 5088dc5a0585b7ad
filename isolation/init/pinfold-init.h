/*
 * The two small processes that every sandbox has. Both are one static program.
 *
 *   worker
 *     `- shim               outside the sandbox: `pinfold-init shim OPTION... -- RUNTIME ARG...`
 *          |- runtime       starts in the sandbox's cgroup, builds the container and exits
 *          `- init          pid 1 of the container, adopted by the shim: `pinfold-init`
 *               `- guests   the processes that the worker asks for, and whatever they start
 *
 * The shim reaps the runtime and the init, so the worker has one child for each sandbox and adopts nothing.
 *
 * Descriptor 3 of both is one end of a packet socket whose other end is the worker's. Every packet is a
 * `struct message`; worker/control.py is the other side. A guest never holds that socket and cannot take it from
 * the init, which is not dumpable. The init exits when the socket closes, and the kernel then kills the rest.
 */
#define _GNU_SOURCE
#include <stdint.h>

/* The shim gets the runtime's program as a descriptor. runtimes/runtime.py says why. */
enum { CONTROL = 3, PROGRAM };

enum kind {
    CREATED = 1,  /* shim: the runtime has gone; value is the init's pid */
    READY,        /* init: waiting for launches */
    LAUNCH,       /* worker: value is argc; carries the descriptors that init.c lists */
    SIGNAL,       /* worker: send signal `value` to the process's group */
    NOT_CONFINED, /* init: joining a cgroup or changing user failed with errno `value`; ENDED follows */
    NO_FOLDER,    /* init: chdir failed with errno `value`; ENDED follows */
    NO_PROGRAM,   /* init: fork or exec failed with errno `value`; ENDED follows */
    ENDED,        /* init: value is the wait status; flags is 1 if the worker's SIGKILL came before the end */
    STARTED,      /* init: value is the pid of a process, as the guest sees it */
};

/* The flags of a launch. The low bits are the umask. */
enum {
    UMASK_BITS = 0777,
    KILL_OTHERS = 01000,
    LOGIN = 02000,      /* it takes its user even if that is root, and the groups among its strings */
    TERMINAL = 04000,   /* its stdin becomes its controlling terminal */
    FILE_TOOL = 010000, /* its arguments are for files.c, and name no program */
    TELL_PID = 020000,  /* STARTED is sent for it */
};

struct message {
    int32_t kind;
    int32_t process; /* the worker's number for it, below MAX_PROCESSES */
    int32_t value;
    int32_t flags;
    /*
     * For LAUNCH: the ids to take, or 0 to stay as the init is. Only an init that is the guest's root can do that.
     * For such a process, KILL_OTHERS reaches only its own user's.
     */
    int32_t user, group;
    /* For ENDED. The last two cover all that the init has reaped, or with `user` or LOGIN this process's own tree. */
    int64_t wall_ns, max_rss_kib, written_blocks;
};

enum { MAX_PROCESSES = 256 };

void warn(const char *what);
_Noreturn void die(const char *what);
void send_message(struct message message);
void close_from(unsigned first);

_Noreturn void file_tool(char **arguments);
int init(void);
int shim(char **options);
