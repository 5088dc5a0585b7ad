/* Chooses between the shim and the init, and has what both use. */
#include "pinfold-init.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

void warn(const char *what)
{
    dprintf(STDERR_FILENO, "pinfold-init: %s: %s\n", what, strerror(errno));
}

_Noreturn void die(const char *what)
{
    warn(what);
    _exit(1);
}

void send_message(struct message message)
{
    /* If the worker has gone, the init learns it from its next read. */
    send(CONTROL, &message, sizeof message, MSG_NOSIGNAL);
}

void close_from(unsigned first)
{
    if (syscall(SYS_close_range, first, INT_MAX, 0) < 0)
        die("close_range");
}

int main(int argc, char **argv)
{
    if (argc > 2 && !strcmp(argv[1], "shim"))
        return shim(argv + 2);
    /* Anywhere else, the init's kill(-1) would reach the caller's other processes. */
    if (getpid() == 1)
        return init();
    dprintf(STDERR_FILENO, "pinfold-init is a sandbox's first process. Only the worker starts it.\n");
    return 2;
}
