// Preloaded into a process, this keeps what a disk would hold of the files in one folder if the power failed: each
// file's content at its last fsync or fdatasync. power_loss.py builds it and puts those contents back.
//
// DISK_FOLDER names the folder, and DISK_SYNCED another that gets a copy of each file, named by its inode.

#define _GNU_SOURCE
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

// A sync takes time, in which a reply that did not wait for it gets out.
#define SYNC_MICROSECONDS 3000

static pthread_mutex_t copying = PTHREAD_MUTEX_INITIALIZER;

static void require(int worked) {
    if (worked) return;
    perror("power_loss.c");
    abort();
}

// Whether `path` is a file in the folder. If so, `copy` becomes the path of its copy.
static int find_copy(const char *path, char *copy) {
    const char *folder = getenv("DISK_FOLDER");
    char real[PATH_MAX];
    struct stat status;
    if (!realpath(path, real) || stat(path, &status) || !S_ISREG(status.st_mode)) return 0;
    if (strncmp(real, folder, strlen(folder)) || real[strlen(folder)] != '/') return 0;
    snprintf(copy, PATH_MAX, "%s/%llu", getenv("DISK_SYNCED"), (unsigned long long)status.st_ino);
    return 1;
}

static int sync_file(int file, long call) {
    char path[32], copy[PATH_MAX], partial[PATH_MAX + 8];
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    if (!find_copy(path, copy)) return syscall(call, file);
    snprintf(partial, sizeof partial, "%s.partial", copy);
    pthread_mutex_lock(&copying);
    const int target = open(partial, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    require(target >= 0);
    // From the caller's own descriptor: closing another would release the process's locks on the file.
    off_t offset = 0;
    for (ssize_t count; (count = sendfile(target, file, &offset, 1 << 30));) require(count > 0);
    close(target);
    usleep(SYNC_MICROSECONDS);
    require(rename(partial, copy) == 0);
    pthread_mutex_unlock(&copying);
    return 0;
}

int fsync(int file) { return sync_file(file, SYS_fsync); }

int fdatasync(int file) { return sync_file(file, SYS_fdatasync); }

// A later file may get the same inode.
int unlink(const char *path) {
    char copy[PATH_MAX];
    if (find_copy(path, copy)) unlinkat(AT_FDCWD, copy, 0);
    return unlinkat(AT_FDCWD, path, 0);
}
