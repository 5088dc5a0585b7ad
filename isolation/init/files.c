/*
 * The file tool. A child of the init runs it in place of a program, so it needs nothing of the image.
 *
 * It works inside the sandbox, as the user that it was launched for. So the kernel checks that user's permissions,
 * and no link or race can lead outside. It exits with 0, or with the errno and the path at fault on stderr.
 * protocols/worker/file_tool.py is the other side, and describes the operations and their records.
 */
#include "pinfold-init.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <netinet/in.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

enum { PIECE = 1 << 18, MAX_WATCHES = 8192 };

static _Noreturn void fail(const char *path)
{
    int number = errno;
    fflush(stdout);
    dprintf(STDERR_FILENO, "%s", path);
    _exit(number);
}

static long check(long result, const char *path)
{
    if (result < 0)
        fail(path);
    return result;
}

static char *joined(const char *folder, const char *name)
{
    char *path;
    check(asprintf(&path, "%s/%s", strcmp(folder, "/") ? folder : "", name), name);
    return path;
}

/* Return the path as an absolute one. It is a copy, since the arguments cannot be written. */
static char *absolute(const char *path)
{
    char folder[PATH_MAX];
    if (*path == '/')
        return strdup(path);
    if (!getcwd(folder, sizeof folder))
        fail(path);
    return strcmp(path, ".") ? joined(folder, path) : strdup(folder);
}

/* Copy up to `most` bytes, or to the end if that is negative. Return how many were copied. */
static long long copy(FILE *from, FILE *to, long long most, const char *path)
{
    static char buffer[PIECE];
    long long done = 0;
    for (size_t size; done != most; done += size) {
        if (!(size = fread(buffer, 1, most < 0 || most - done > PIECE ? PIECE : most - done, from)))
            break;
        if (fwrite(buffer, 1, size, to) != size)
            fail(path);
    }
    if (ferror(from))
        fail(path);
    return done;
}

/* As `copy` to stdout, of a file from its start. The kernel lends the file's pages to the socket, where it can. */
static long long send_file(FILE *file, long long most, const char *path)
{
    off_t done = 0;
    check(fflush(stdout), path);
    while (done != most) {
        ssize_t size = sendfile(STDOUT_FILENO, fileno(file), &done, most < 0 ? INT_MAX : most - done);
        if (size < 0 && !done)
            return copy(file, stdout, most, path); /* It cannot for some files of /proc. */
        if (!check(size, path))
            break;
    }
    return done;
}

/* Open only a regular file. A pipe or a device could block, or never end. */
static FILE *open_regular(const char *path, int flags)
{
    struct stat status;
    int fd = check(open(path, flags | O_NONBLOCK | O_NOCTTY, 0666), path);
    check(fstat(fd, &status), path);
    errno = S_ISDIR(status.st_mode) ? EISDIR : EINVAL;
    FILE *file = S_ISREG(status.st_mode) ? fdopen(fd, flags & O_WRONLY ? "w" : "r") : NULL;
    if (!file)
        fail(path);
    return file;
}

static void make_parents(char *path)
{
    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = 0;
        if (mkdir(path, 0777) < 0 && errno != EEXIST)
            fail(path);
        *slash = '/';
    }
}

static FILE *create(char *path)
{
    make_parents(path);
    return open_regular(path, O_WRONLY | O_CREAT | O_TRUNC);
}

/* Return an id's name in the guest's own table, or else its number. The last answer is cached for the next file. */
static const char *name_of(unsigned id, bool of_group)
{
    static struct { unsigned id; char name[64]; } known[2];
    char line[256], name[64], *found = known[of_group].name;
    unsigned number;
    if (*found && known[of_group].id == id)
        return found;
    sprintf(found, "%u", known[of_group].id = id);
    FILE *table = fdopen(open(of_group ? "/etc/group" : "/etc/passwd", O_RDONLY | O_NONBLOCK), "r");
    for (int lines = 0; table && lines < 10000 && fgets(line, sizeof line, table); lines++)
        if (sscanf(line, "%63[^:]:%*[^:]:%u", name, &number) == 2 && number == id) {
            strcpy(found, name);
            break;
        }
    if (table)
        fclose(table);
    return found;
}

static void print_entry(const char *path, const struct stat *status)
{
    char target[PATH_MAX] = "";
    struct stat followed = *status;
    if (S_ISLNK(status->st_mode) && (readlink(path, target, sizeof target - 1) < 0 || stat(path, &followed) < 0))
        followed.st_mode = 0;
    printf("%u%c%u%c%lld%c%lld%c%ld%c", status->st_mode, 0, followed.st_mode, 0, (long long)status->st_size, 0,
           (long long)status->st_mtim.tv_sec, 0, status->st_mtim.tv_nsec, 0);
    printf("%s%c%s%c%s%c%s%c", name_of(status->st_uid, false), 0, name_of(status->st_gid, true), 0, path, 0, target, 0);
}

static void describe(const char *path)
{
    struct stat status;
    check(lstat(path, &status), path);
    print_entry(path, &status);
}

/* Visit each entry in name order, and a folder before what it holds. What vanishes meanwhile is left out. */
static void walk(const char *folder, long depth, bool strict, void (*visit)(const char *, const struct stat *))
{
    struct dirent **names;
    struct stat status;
    int count = scandir(folder, &names, NULL, alphasort);
    if (count < 0) {
        if (strict && errno != ENOENT)
            fail(folder);
        return;
    }
    for (int i = 0; i < count; i++) {
        char *name = names[i]->d_name, *path = joined(folder, name);
        if (strcmp(name, ".") && strcmp(name, "..") && lstat(path, &status) == 0) {
            visit(path, &status);
            if (S_ISDIR(status.st_mode) && depth > 1)
                walk(path, depth - 1, strict, visit);
        }
        free(path);
        free(names[i]);
    }
    free(names);
}

static void need_folder(const char *path)
{
    close(check(open(path, O_RDONLY | O_DIRECTORY), path));
}

/* A file that changes meanwhile is cut or padded to the size in its entry. */
static void pack_entry(const char *path, const struct stat *status)
{
    FILE *file = S_ISREG(status->st_mode) ? open_regular(path, O_RDONLY) : NULL;
    print_entry(path, status);
    if (file) {
        /* Small files share a write. */
        long long size = status->st_size < PIECE ? copy(file, stdout, status->st_size, path)
                                                 : send_file(file, status->st_size, path);
        for (; size < status->st_size; size++)
            putchar(0);
        fclose(file);
    }
}

static void unpack(char *folder)
{
    enum { MODE, SIZE, TIME, NAME, TARGET, FIELDS };
    char *fields[FIELDS] = {0};
    size_t sizes[FIELDS] = {0};
    make_parents(joined(folder, ""));
    need_folder(folder);
    for (;;) {
        for (int i = 0; i < FIELDS; i++)
            if (getdelim(&fields[i], &sizes[i], 0, stdin) < 0)
                return;
        mode_t mode = atoi(fields[MODE]);
        char *path = joined(folder, fields[NAME]), *target = fields[TARGET];
        make_parents(path);
        if (S_ISDIR(mode)) {
            if (mkdir(path, (mode & 0777) | 0700) < 0 && errno != EEXIST)
                fail(path);
            need_folder(path);
        } else if (unlink(path) < 0 && errno != ENOENT) {
            fail(path);
        } else if (S_ISLNK(mode)) {
            check(symlink(target, path), path);
        } else if (*target) {
            check(link(target = joined(folder, target), path), path);
            free(target);
        } else {
            struct timespec times[] = {{.tv_nsec = UTIME_OMIT}, {.tv_sec = atoll(fields[TIME])}};
            FILE *file = create(path);
            copy(stdin, file, atoll(fields[SIZE]), path);
            check(fflush(file) | fchmod(fileno(file), mode & 0777) | futimens(fileno(file), times), path);
            check(fclose(file), path);
        }
        free(path);
    }
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    if (remove(path) < 0 && errno != ENOENT)
        fail(path);
    return 0;
}

static int watches;
static char *watched[MAX_WATCHES];

static void add_watch(const char *path, const struct stat *status)
{
    if (status && !S_ISDIR(status->st_mode))
        return;
    int number = inotify_add_watch(watches, path, IN_CREATE | IN_MODIFY | IN_ATTRIB | IN_DELETE | IN_MOVE | IN_ONLYDIR);
    if (number >= MAX_WATCHES)
        errno = ENOSPC;
    if (number >= MAX_WATCHES || (number < 0 && (!status || errno == ENOSPC)))
        fail(path);
    if (number >= 0) {
        free(watched[number]);
        watched[number] = strdup(path);
    }
}

static _Noreturn void watch(const char *folder, long depth)
{
    _Alignas(struct inotify_event) static char buffer[1 << 16];
    watches = check(inotify_init(), folder);
    add_watch(folder, NULL);
    if (depth > 1)
        walk(folder, depth - 1, false, add_watch);
    printf("0%c%s%c", 0, folder, 0);
    for (struct inotify_event *event;;) {
        fflush(stdout);
        char *end = buffer + check(read(watches, buffer, sizeof buffer), folder);
        for (char *at = buffer; at < end; at += sizeof *event + event->len) {
            event = (struct inotify_event *)at;
            if (event->mask & IN_Q_OVERFLOW) {
                errno = ENOBUFS;
                fail(folder);
            }
            if (!event->len)
                continue;
            char *path = joined(watched[event->wd], event->name);
            if (depth > 1 && event->mask & IN_ISDIR && event->mask & (IN_CREATE | IN_MOVED_TO)) {
                add_watch(path, &(struct stat){.st_mode = S_IFDIR});
                walk(path, depth - 1, false, add_watch);
            }
            printf("%u%c%s%c", event->mask, 0, path, 0);
            free(path);
        }
    }
}

static void pour(int from, int to)
{
    static char buffer[PIECE];
    for (ssize_t size; (size = read(from, buffer, sizeof buffer)) > 0;)
        for (ssize_t done = 0, more; done < size; done += more)
            if ((more = write(to, buffer + done, size - done)) < 0)
                return;
}

/* Connect to a port on either loopback address, and write one byte to stdout once connected. */
static void connect_to(const char *port)
{
    struct sockaddr_in four = {AF_INET, htons(atoi(port)), {htonl(INADDR_LOOPBACK)}};
    struct sockaddr_in6 six = {AF_INET6, four.sin_port, 0, IN6ADDR_LOOPBACK_INIT};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    if (connect(fd, (void *)&four, sizeof four) < 0 &&
        connect(fd = socket(AF_INET6, SOCK_STREAM, 0), (void *)&six, sizeof six) < 0) {
        errno = ECONNREFUSED;
        fail(port);
    }
    check(write(STDOUT_FILENO, "", 1), port);
    if (check(fork(), port) == 0) {
        close(STDOUT_FILENO);
        pour(STDIN_FILENO, fd);
        shutdown(fd, SHUT_WR);
    } else {
        pour(fd, STDOUT_FILENO);
    }
}

_Noreturn void file_tool(char **arguments)
{
    char *operation = arguments[0], *path = absolute(arguments[1]), *more = arguments[2];
    struct stat status;
    if (!strcmp(operation, "read")) {
        send_file(open_regular(path, O_RDONLY), -1, path);
    } else if (!strcmp(operation, "write")) {
        FILE *file = create(path);
        copy(stdin, file, -1, path);
        check(fclose(file), path);
        describe(path);
    } else if (!strcmp(operation, "stat")) {
        describe(path);
    } else if (!strcmp(operation, "list")) {
        need_folder(path);
        walk(path, atol(more), false, print_entry);
    } else if (!strcmp(operation, "mkdir")) {
        make_parents(path);
        check(mkdir(path, 0777), path);
        describe(path);
    } else if (!strcmp(operation, "move")) {
        check(lstat(path, &status), path);
        make_parents(more = absolute(more));
        check(rename(path, more), more);
        describe(more);
    } else if (!strcmp(operation, "remove")) {
        describe(path);
        check(nftw(path, remove_entry, 16, FTW_DEPTH | FTW_PHYS), path);
    } else if (!strcmp(operation, "pack")) {
        need_folder(path);
        describe(path);
        walk(path, LONG_MAX, true, pack_entry);
    } else if (!strcmp(operation, "unpack")) {
        unpack(path);
        describe(path);
    } else if (!strcmp(operation, "watch")) {
        watch(path, atol(more));
    } else if (!strcmp(operation, "connect")) {
        connect_to(more);
    } else {
        _exit(ENOSYS);
    }
    _exit(fflush(stdout) ? errno : 0);
}
