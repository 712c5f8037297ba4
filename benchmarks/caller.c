/* Calls one of the functions in exports.h: caller FUNCTION SECONDS SIZE...
 *
 * It reads an array of each size from stdin, calls the function, and writes the arrays to stdout.
 * Then it repeats the call for that many seconds, and writes the least time as a double.
 * Its exit status is what the function returned.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

struct function {
    int (*call)(void **arrays, void *scratch);
    size_t scratch_bytes;
};

#include "exports.h"

enum { FAILED = 99 };

/* Aligned to 64, and followed within 64 bytes by an unreadable page. */
static void *fenced(size_t size) {
    size_t page = sysconf(_SC_PAGESIZE), lines = (size + 63) / 64 * 64;
    size_t room = (lines + page - 1) / page * page;
    char *start = mmap(0, room + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || mprotect(start + room, page, PROT_NONE)) exit(FAILED);
    return memset(start + room - lines, 0xFF, size);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

int main(int argc, char **argv) {
    struct function function = functions[atoi(argv[1])];
    int count = argc - 3;
    void **arrays = calloc(count + 1, sizeof *arrays), *scratch = fenced(function.scratch_bytes);
    for (int n = 0; n < count; n++) {
        size_t size = atoll(argv[3 + n]);
        arrays[n] = fenced(size);
        if (fread(arrays[n], 1, size, stdin) != size) return FAILED;
    }
    int status = function.call(arrays, scratch);
    for (int n = 0; n < count; n++) fwrite(arrays[n], 1, atoll(argv[3 + n]), stdout);
    double least = 1e9;
    for (double deadline = now() + atof(argv[2]), start; (start = now()) < deadline;) {
        function.call(arrays, scratch);
        double seconds = now() - start;
        if (seconds < least) least = seconds;
    }
    fwrite(&least, sizeof least, 1, stdout);
    return status;
}
